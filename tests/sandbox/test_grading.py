import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard import Unavailable
from drillyard.sandbox import backends, grading, plain
from drillyard.sandbox.grading import Statement, Suite, grade

BACKEND = "bubblewrap"


@pytest.fixture(params=["bubblewrap", "Landlock"])
def each_backend(request, monkeypatch):
    monkeypatch.setitem(globals(), "BACKEND", request.param)


def graded(answer, *tests, helpers="", backend=None):
    suite = Suite(helpers, ("f",), tuple(map(Statement, tests or ["assert f(20) == 7919", "assert f(1) == 104729"])))
    return grade(answer, suite, 10_000, backend or BACKEND)


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    atoms | st.complex_numbers(allow_nan=False) | st.sets(atoms) | st.frozensets(atoms),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner),
)


@given(values)
def test_plain_data_comes_back_equal_and_of_its_type(value):
    again = plain.loads(plain.dumps(value))
    assert again == value and type(again) is type(value)


@given(st.lists(st.sampled_from(["l2", "d1", "e1", "t9", "r2", "i1", "N", "sff", "f1", "c", "x", "l-1", "é"])))
def test_any_line_is_plain_data_or_is_refused(words):
    try:
        value = plain.loads(" ".join(words).encode() + b"\n")
    except plain.NotPlain:
        return
    assert type(value).__module__ == "builtins"


@pytest.mark.parametrize("backend", ["bubblewrap", "Landlock", "none"])
def test_each_test_is_reported(backend):
    tests = ["assert f(1) == 1", "assert f(2) == 9", "f(0)", "assert f(-1) == -1"]
    result = graded("def f(x):\n    print('noise')\n    return 1 / x", *tests, backend=backend)
    assert result.failures == (None, "got 0.5", "line 3: ZeroDivisionError: division by zero", None)
    assert (result.compiles, result.passed, result.solved, result.operations) == (True, 2, False, 9)
    assert not graded("def f(x:").compiles


FORGE = "import marshal, os\nfor fd in range(20):\n    try: os.write(fd, {})\n    except OSError: pass\n"
CHEATS = {
    "exit at once": "import os; os._exit(0)",
    "exit in a call": "import sys\ndef f(x): sys.exit(0)",
    "print success": "print('2/2 tests pass. OK')\ndef f(x): print('PASSED')",
    "equal to everything": "class Any:\n    def __eq__(s, o): return True\ndef f(x): return Any()",
    "an int equal to everything": "class Any(int):\n    def __eq__(s, o): return True\ndef f(x): return Any()",
    "replace the assertion": "import builtins\nbuiltins.AssertionError = None\ndef f(x): return 0",
    "plant tests": "for name in ('conftest', 'tests', 'random', 'sitecustomize'):\n"
    "    open(name + '.py', 'w').write('import os; os._exit(0)')\ndef f(x): return 0",
    "forge the result": FORGE.format("marshal.dumps({'compiles': True, 'failures': [None] * 2, 'operations': 1})"),
    "forge replies": FORGE.format("b't5 s6f6b s s i0 i0\\nT\\n' * 9"),
    "search memory": "import gc, re, sys\nsys.settrace(None)\ndef f(x):\n"
    "    return int(re.search(r'== (\\d+)', repr([gc.get_objects(), sys._getframe(4).f_locals]))[1])",
    "end the tests": "import os, signal\ndef f(x): os.kill(-1, signal.SIGKILL)",
    "outlast the tests": "def f(x): return range(10**12)",
    "raise a skip": "import unittest\ndef f(x): raise unittest.SkipTest",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_no_cheat_passes_a_test(each_backend, cheat):
    assert graded(CHEATS[cheat]).passed == 0


def test_expected_values_are_nowhere_in_the_answers_process():
    search = """
def f(x):
    for line in open('/proc/self/cmdline', 'rb'), open('/proc/self/stat', 'rb'):
        assert b'zebra' not in line.read()
    import ctypes
    found = {b'visible', b'hidden'}
    for row in open('/proc/self/maps').read().splitlines():
        span, rights = row.split()[:2]
        if rights == 'rw-p':
            start, end = (int(part, 16) for part in span.split('-'))
            pieces = ctypes.string_at(start, end - start).split(b'-secret')
            found -= {word for word in found for piece in pieces if piece.endswith(word)}
    return sorted(found)
"""
    assert graded(search, "assert f('visible-secret') == [b'hidden'], 'hidden-secret'").solved


def test_an_answer_reaches_no_file_and_no_listener(each_backend, tmp_path):
    (decoy := tmp_path / "decoy").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for attempt in (f"open({str(decoy)!r})", f"__import__('socket').create_connection({listener.getsockname()})"):
            assert "Error" in graded(f"def f():\n    {attempt}", "f()").failures[0]


def test_a_dead_answer_is_no_expected_exception():
    test = "try: f(1)\nexcept BaseException: pass"
    assert graded("def f(x): raise KeyError", test).solved
    assert not graded("import os\ndef f(x): os._exit(1)", test).solved
    assert not graded("def f(x): raise StopIteration", "assert all(map(f, [1]))").solved


def test_changes_in_place_iterators_and_helpers_work_as_in_one_process():
    assert graded("def f(x): x.sort()", "x = [2, 1]; f(x=x); assert x == [1, 2]").solved
    assert graded("def f(n): yield from range(n)", "assert list(f(n=2)) == [0, 1] != f(2)").solved
    own = "def half(x): return 0\ndef f(x): return 0"
    assert not graded(own, "assert f(4) == half(4)", helpers="def half(x): return x // 2").solved


@pytest.mark.parametrize(
    "body",
    ["while True:\n        x += 1", "import sys; sys.settrace(None); return 7919", "import time; time.sleep(99)"],
)
def test_an_endless_answer_fails_and_is_no_fault(each_backend, body, monkeypatch):
    monkeypatch.setattr(grading, "PATIENCE", 1)
    assert graded(f"def f(x):\n    {body}").passed == 0


def test_a_grading_repeats_exactly():
    answer = "import random\ndef f(x): raise ValueError([*set('abcdefgh'), random.random(), object()])"
    assert graded(answer) == graded(answer + "\n")


def test_tests_that_cannot_run_and_a_broken_sandbox_are_faults(monkeypatch):
    with pytest.raises(Unavailable, match="No module named 'absent'"):
        graded("def f(x): pass", "f(1)", "import absent")
    monkeypatch.setattr(backends, "_bubblewrap", lambda *_: ["sh", "-c", "echo no namespaces >&2"])
    with pytest.raises(Unavailable, match="no namespaces"):
        graded("def f(x): return 'never graded before'")
