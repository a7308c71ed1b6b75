import csv
import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import write_rows

import drillyard
from drillyard import InputError, Task, Unavailable
from drillyard.data.files import RawRow
from drillyard.envs.code import answers, bugs, files
from drillyard.envs.code.library import library

PROGRAMS = [problem for problems in library().values() for problem in problems]
ARENA = {
    "task_id": "easy-1",
    "difficulty": "easy",
    "description": "Add.",
    "buggy_code": "def add(a, b)\n    return a - b",
    "test_code": "assert add(1, 2) == 3\nassert add(40, 2) == 42",
    "optimal_time_seconds": 0.05,
}
HUMANEVAL = {
    "task_id": "Python/7",
    "declaration": "def twice(x):\n    return 2 * x\n\n\ndef half(x):\n",
    "canonical_solution": "    return x // 2\n",
    "buggy_solution": "    return x // 3\n",
    "test": "def check(candidate):\n    assert True\n    for x in range(9):\n"
    "        assert candidate(twice(x)) == x\ncheck(half)",
    "example_test": "",
    "entry_point": "half",
}
MBPP = {
    "task_id": 3,
    "query": "Write a function for the longer side.",
    "gold": "import math\r\ndef side(a, b): # comment\r\n\treturn math.sqrt(a * a + b * b) ",
    "tests": ["assert side(3, 4) == 5", "assert math.isclose(side(1, 1), 2 ** 0.5)"],
    "test_setup_code": "",
}
FIX = "def add(a, b):\n    return a + b"


def opened(tmp_path, row, **changes):
    env = drillyard.make("code", tasks=write_rows(tmp_path / "tasks.jsonl", [row | changes]))
    return env, env.reset(Task(0, "test"))


def test_there_are_enough_programs_and_no_split_shares_one():
    assert (
        len({problem.id for problem in PROGRAMS}) == len({problem.fix for problem in PROGRAMS}) == len(PROGRAMS) > 100
    )
    assert len(library()["test"]) >= 25


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.parametrize("split", library())
def test_every_program_gets_a_bug_that_the_expert_mends(split, level):
    count = len(library()[split])
    figures = drillyard.evaluate("code", "expert", split=split, level=level, episodes=count)
    assert (figures["success"], figures["tasks"], figures["turns"]) == (1, count, 1 + (level == 3))
    assert set(figures["kinds"]) <= set(bugs.KINDS[level][0])
    assert split != "train" or len(figures["kinds"]) == len(bugs.KINDS[level][0])


@given(st.sampled_from(PROGRAMS), st.integers())
def test_one_edit_undoes_any_bug(problem, seed):
    lines = problem.fix.split("\n")
    for bug in bugs.shuffled(lines, [*bugs.LOUD, *bugs.QUIET, "slowness"], random.Random(seed)):
        buggy = bugs.planted(lines, [bug])
        assert answers.applied(answers.toward(problem.fix, buggy), buggy) == (problem.fix, True)


@given(st.text(st.sampled_from(["`", "\n", " ", "d", "LINE 1:", "def f", "```"]).map(lambda text: text[0])) | st.text())
def test_any_answer_gives_code_or_a_reason(answer):
    try:
        code, _ = answers.applied(answer, FIX)
    except answers.Unusable as reason:
        assert str(reason)
    else:
        assert code


@pytest.mark.parametrize(
    "answer",
    [
        FIX,
        f"```python\n{FIX}\n```",
        f"Line 2: was wrong. Here:\r\n```\r\n{FIX}\r\n```\r\nUse it so:\n```py\nadd(1, 2)\n```",
        f"Before:\n```\ndef add(): pass\n```\nAfter:\n```Python\n{FIX}",
        "LINE 2: return a + b",
        "line 2:     return a + b\nThat was the bug.",
        "```\nLINE 2: return a + b\n```",
        "No need to import anything.\n`LINE 2: return a + b`\nSo:\n```\nadd(1, 2)\n```",
        "LINE 2: return 0\nLINE 2: return a + b",
    ],
)
def test_the_forms_of_an_answer(answer):
    assert answers.applied(answer, FIX.replace("+", "-"))[0] == FIX


def test_rewards_are_for_progress_and_the_advice_changes(tmp_path):
    env, opening = opened(tmp_path, ARENA)
    assert "1: def add(a, b)\n" in opening and "0/2 tests pass. line 1: SyntaxError" in opening
    actions = ["LINE 1: def add(a, b):", "LINE 2: return 3", "LINE 2: return a - b", "LINE 9: x", FIX]
    steps = [env.step(action) for action in actions]
    assert [{name: value for name, value in step.reward.items() if value} for step in steps] == [
        {"compiles": 0.2, "turn_cost": -0.1},
        {"tests": 0.25, "turn_cost": -0.1},
        {"tests": -0.25, "turn_cost": -0.1, "repeated": -0.1},
        {"turn_cost": -0.1},
        {"tests": 0.5, "solved": 1, "speed": 0.2, "turn_cost": -0.1},
    ]
    assert [step.solved for step in steps] == [False] * 4 + [True]
    assert "assert add(1, 2) == 3 failed: got -1" in steps[0].observation
    assert "hidden" in steps[1].observation and "42" not in str([step.observation for step in steps])
    assert len({step.observation.rpartition("\n")[2] for step in steps}) == 5


def test_a_slower_fix_earns_less():
    def speed(extra):
        env = drillyard.make("code")
        env.reset(Task(0, id="easy-1"))
        return env.step(f"def sum_of_squares(xs):\n    {extra}\n    return sum(x * x for x in xs)").reward["speed"]

    assert speed("pass") > speed("[0 for _ in range(99)]") > speed("[0 for _ in range(10**6)]") == 0


def test_a_named_task_is_always_the_same():
    assert len({drillyard.make("code").reset(Task(seed, id="hard-7")) for seed in range(3)}) == 1
    with pytest.raises(InputError, match="easy-N"):
        drillyard.make("code").reset(Task(0, id="easy-0"))


@pytest.mark.parametrize(
    "tests",
    [
        "import unittest\nclass T(unittest.TestCase):\n    def setUp(self): self.n = 3\n"
        "    def test_a(self): self.assertEqual(add(1, 2), self.n)\n"
        "    def test_b(self):\n        with self.assertRaises(TypeError): add(1, '')\n"
        "if __name__ == '__main__':\n    unittest.main()",
        "from solution import add\ndef test_a():\n    assert add(1, 2) == 3\ndef test_b():\n    assert add(0, 0) == 0",
        "total = add(1, 2)\nassert total == 3\nassert add(0, 0) == 0",
    ],
)
def test_styles_of_arena_tests(tests, tmp_path):
    env, opening = opened(tmp_path, ARENA, test_code=tests, buggy_code=FIX.replace("+", "-"))
    assert "1/2 tests pass" in opening and env.step(FIX).solved


@pytest.mark.parametrize(
    "more",
    [
        "def expect(got, want):\n    assert got == want\nexpect(add(2, 2), 4)",
        "def check(got, want):\n    assert got == want\ncheck(add(2, 2), 4)",
        "def check(truth):\n    assert truth\ncheck(add(2, 2) == 4)",
        "if add(2, 2) != 4: raise AssertionError",
        "x = 1 / (add(2, 2) - 3)",
        "if __name__ == '__main__':\n    assert add(2, 2) == 4",
        "def test_b(n=2): assert add(n, n) == 4",
        "def run(): assert add(2, 2) == 4\nrun()",
        "import unittest\nclass Base(unittest.TestCase):\n    def setUp(self): self.n = 2\n"
        "class Mixin:\n    def test_a(self): self.assertEqual(add(self.n, 2), 4)\n"
        "class T(Mixin, Base):\n    @unittest.skip('later')\n    def test_b(self): assert False",
    ],
)
def test_no_check_is_passed_over(more, tmp_path):
    env, _ = opened(tmp_path, ARENA, test_code=f"assert add(1, 2) == 3\n{more}")
    assert not env.step("def add(a, b): return 3").solved and env.step(FIX).solved


def test_helpers_are_the_tasks_own(tmp_path):
    env, _ = opened(tmp_path, HUMANEVAL)
    assert not env.step("def twice(x): return x\ndef half(x): return x").solved
    assert env.step(env.expert()).solved


@pytest.mark.parametrize("level", [1, 2, 3])
def test_correct_code_gets_bugs(level, tmp_path):
    options = {"tasks": str(write_rows(tmp_path / "tasks.jsonl", [MBPP]))}
    assert drillyard.evaluate("code", "expert", env_options=options, level=level, episodes=3)["success"] == 1


@pytest.mark.parametrize("row", [ARENA, HUMANEVAL, MBPP])
def test_a_saved_table_or_one_object_gives_the_same_task(row, tmp_path):
    with (tmp_path / "tasks.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["My tasks"], [], [name.upper() for name in row], row.values()])
    (tmp_path / "task.json").write_text(json.dumps(row, indent=2))
    for name in ("tasks.CSV", "task.json"):
        assert drillyard.make("code", tasks=tmp_path / name).reset(Task(0, "test")) == opened(tmp_path, row)[1]


def test_a_files_programs_keep_their_split_as_it_grows(tmp_path):
    def seen(count, split):
        rows = [
            ARENA | {"task_id": n, "description": f"Task {n}", "test_code": f"assert add({n}, 1)"} for n in range(count)
        ]
        env = drillyard.make("code", tasks=write_rows(tmp_path / f"{count}.jsonl", rows))
        return {env.reset(Task(seed, split)).partition("\n")[0] for seed in range(count)}

    assert seen(20, "train") <= seen(30, "train") and not seen(30, "train") & seen(30, "test")
    with pytest.raises(InputError, match="train split"):
        seen(1, "train")


def test_a_program_is_known_alike_by_every_python():
    row = RawRow("line 1", ARENA | {"test_code": "import math\ndef test():\n    assert add(1, 2) == 3"}, ())
    assert files._problem(row, "a").program == "92d8424c018c"  # as Python 3.11 has it


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_code": ""}, "line 1: 'test_code' is missing"),
        ({"test_code": "assert add(1"}, "not valid Python"),
        ({"test_code": "add(1, 2)"}, "no test calls"),
        ({"test_code": "def test_a(fixture): assert add(1, 2)"}, "no fixtures"),
        ({"difficulty": "brutal"}, "easy, medium, hard"),
        ({"optimal_time_seconds": "soon"}, "number above 0"),
        ({"buggy_code": "class add: pass"}, "plain data"),
        ({"buggy_code": "#" * 200_000}, "at most 100,000"),
    ],
)
def test_a_bad_row_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, ARENA, **changes)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ARENA | {"test_code": "import absent\nassert add(1, 2)"}, "easy-1: Its tests cannot run"),
        (ARENA | {"buggy_code": FIX}, "already passes"),
        (HUMANEVAL | {"canonical_solution": "    return 0"}, "own solution fails"),
    ],
)
def test_a_task_that_cannot_be_graded_is_a_fault(row, message, tmp_path):
    with pytest.raises(Unavailable, match=message):
        opened(tmp_path, row)


@pytest.mark.skipif("HUMANEVALFIX" not in os.environ, reason="HUMANEVALFIX names no file of its rows")
def test_the_published_fixes_solve_every_row_and_the_bugs_none():
    path = Path(os.environ["HUMANEVALFIX"])
    env = drillyard.make("code", tasks=path)
    for row in map(json.loads, path.read_text().splitlines()):
        env.reset(Task(0, id=row["task_id"]))
        assert not env.step(row["declaration"] + row["buggy_solution"]).solved
        assert env.step(row["declaration"] + row["canonical_solution"]).solved
