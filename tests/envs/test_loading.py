import random

import pytest
from toys import GUESS, Echo

from drillyard import InputError, Task, evaluate, make


def test_files_modules_and_classes_are_all_environments():
    assert make(GUESS).reset(Task(0)) == "Your guess?"
    assert make("toys:Echo", prize=3).prize == make(Echo, prize=3).prize == 3


def test_a_file_imports_its_neighbours_and_replaces_no_module(tmp_path):
    (tmp_path / "neighbour_of_env.py").write_text("from toys import Echo\n")
    (tmp_path / "random.py").write_text("from neighbour_of_env import Echo\nclass Own(Echo): pass\n")
    assert type(make(f"{tmp_path}/random.py:Own")).__name__ == "Own"
    assert __import__("random") is random


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("devop", {}, "Did you mean 'devops'"),
        ("missing.py:Env", {}, "does not exist"),
        ("guess.py", {}, "Name the class too"),
        (GUESS[:-1], {}, "Did you mean 'Guess'"),
        ("no_such_module:Env", {}, "No module named 'no_such_module'"),
        ("toys:arena", {}, "subclass of drillyard.Env"),
        ("toys:Echo", {"price": 1}, "Did you mean 'prize'"),
    ],
)
def test_a_wrong_name_is_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        make(name, **options)


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    file = tmp_path / "own.py"
    file.write_text(
        "from toys import Echo\n"
        "class Own(Echo):\n    def __init__(self, size: Absent = 1): super().__init__()\n"
        "def reward(completions: list[Absent]): return [7.0] * len(completions)\n"
    )
    figures = evaluate(f"{file}:Own", "random", reward=f"{file}:reward", episodes=2)
    assert figures["reward"] >= 7
