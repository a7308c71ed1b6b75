import io
import json
import os
import socket
import subprocess
import sys

import pytest
from toys import GUESS

from drillyard.cli.arguments import parse
from drillyard.cli.main import main


def test_json_is_the_only_thing_on_standard_output(model, tmp_path, capsys):
    (tmp_path / "loud.py").write_text("import toys\nprint('hello')\nclass Loud(toys.Echo): pass\n")
    assert (
        main(["train", f"{tmp_path}/loud.py:Loud", "--smoke", "--json", f"--model={model}", f"--out={tmp_path}/r"]) == 0
    )
    shown = capsys.readouterr()
    assert json.loads(shown.out).keys() >= {"before", "warm", "after", "gain", "seconds_per_step", "alerts"}
    assert "hello" in shown.err and "step 3/3" in shown.err


def test_eval_reports_and_keeps_its_episodes(tmp_path, capsys):
    assert (
        main(
            [
                "eval",
                "toys:Echo",
                "--policy=expert",
                "--episodes=9",
                "-e",
                "prize=5",
                "--level=1",
                "--json",
                f"--out={tmp_path}",
            ]
        )
        == 0
    )
    figures = json.loads(capsys.readouterr().out)
    assert (figures["episodes"], figures["success"], figures["reward"]) == (9, 1, 5)
    assert json.loads((tmp_path / "report.json").read_text()) == figures
    assert (tmp_path / "episodes.db").exists()


def test_a_person_plays(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n2\n3\n"))
    assert main(["play", "toys:Echo", "--json"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["solved"]
    assert "Say the digit." in shown.err and "[solved" in shown.err


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("true", True),
        ("[1, 2]", [1, 2]),
        ('"3"', "3"),
        *((text, text) for text in ("a b", "007", "", "1,2", "1 # x", "a=b")),
    ],
)
def test_a_keyword_is_a_toml_value_or_else_text(text, value):
    assert parse(["play", "x", "-e", f"key={text}"])["env_options"] == {"key": value}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("train", "Name an environment"),
        ("train nothing", "Unknown environment 'nothing'"),
        ("train toys:Echo --step 3", "Did you mean '--steps'"),
        ("train toys:Echo --steps many", "'steps' cannot be 'many'"),
        ("train toys:Echo --steps 1 --episodes 1", "not both"),
        ("train toys:Echo --learning-rate nan", "finite"),
        ("train toys:Echo --algorithm magic", "Known: grpo, ppo"),
        ("train toys:Echo --level 3", "no level 3"),
        ("train toys:Echo --split train", "never sees"),
        ("train toys:Echo -e prize", "KEY=VALUE"),
        ("train toys:Echo -e prize=nan", "gave nan for 'prize'"),
        ("train toys:Echo --config missing.toml", "No such file"),
        ("train toys:Echo --config typo.toml", "Did you mean 'learning_rate'"),
        ("train toys:Echo --model ./no/such/model", "Unknown model"),
        ("train toys:Echo --out typo.toml/run", "is a file"),
        (f"train {GUESS} --warm-start 2", "Guess has none"),
        ("eval toys:Echo", "--policy"),
        (f"eval {GUESS} --policy expert", "no `expert`"),
        ("resume .", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("learnig_rate = 1")
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert os.listdir() == ["typo.toml"]


def test_no_network_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        command = [sys.executable, "-m", "drillyard", "train", GUESS]
        result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot be reached" in line


def test_commands_that_need_no_model_never_import_torch():
    script = (
        "import sys; from drillyard.cli.main import main;"
        "assert main(['play', 'devops', '--policy=expert']) == 0;"
        "assert main(['eval', 'devops', '--policy=random', '--episodes=2']) == 0;"
        "assert main(['train', 'devops', '--level=9']) == 2;"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
