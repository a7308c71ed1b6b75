"""`episodes` and `report`. tests/heavy/test_page.py opens the page in a browser."""

import json
from pathlib import Path

import pytest
import torch
from servers import chat, mock
from toys import Echo, role_rows, write_rows

import drillyard
from drillyard import InputError
from drillyard.cli.main import main
from drillyard.runs.folder import Run


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    sizes = {"steps": 3, "warm_start": 1, "tasks_per_step": 3, "group_size": 4, "eval_episodes": 6}
    report = drillyard.train(Echo, model=model, **sizes, out=tmp_path_factory.mktemp("runs") / "first")
    assert "srcdoc=" in report._repr_html_() and json.loads(json.dumps(report)) == Run(Path(report["run"])).report()
    return Path(report["run"])


def test_filters_and_numbers(run, capsys):
    assert drillyard.episodes(run)["episodes"] == 16 + 36 + 4 * 6
    assert drillyard.episodes(run, phase="reward", step="3-4")["episodes"] == 24
    wanted = [one for one in Run(run).store().get("imitation", 1) if (one.task.level, one.kind) == (2, "digit 1")]
    assert (
        drillyard.episodes(run, phase="imitation", level=2, kind="digit 1", outcome="solved")["episodes"]
        == len(wanted)
        > 0
    )
    (shown,) = drillyard.episodes(run, number=14)["shown"]
    assert shown["messages"] == Run(run).store().get("reward", 3)[1].messages()
    assert main(["episodes", str(run), "--number=1", "--number=36"]) == 0
    assert "--- reward episode 36: step 4" in capsys.readouterr().out
    with pytest.raises(InputError, match="Did you mean 'digit"):
        drillyard.episodes(run, kind="digits 1")


def test_an_export_keeps_held_out_tasks_back_and_overwrites_nothing(run, tmp_path):
    file = tmp_path / "rows.jsonl"
    assert (
        drillyard.episodes(run, export=file)["exported"]["held_out"] == 24 and len(file.read_text().splitlines()) == 52
    )
    with pytest.raises(InputError, match="needs a new file"):
        drillyard.episodes(run, export=file)
    with pytest.raises(InputError, match="all held-out tasks"):
        drillyard.episodes(run, phase="after", export=tmp_path / "held.jsonl")


def test_a_served_teachers_solved_episodes_teach_a_small_model(model, tmp_path, own_reply_cache):
    with mock(chat(lambda messages: messages[-3]["content"] if len(messages) > 2 else "Hm.")) as (url, _):
        drillyard.evaluate(Echo, f"openai:big@{url}", split="train", level=1, episodes=9, out=tmp_path / "taught")
    drillyard.episodes(tmp_path / "taught", outcome="solved", export=tmp_path / "rows.jsonl")
    preview = drillyard.sft(tmp_path / "rows.jsonl", model=model, dry_run=True)
    assert preview["data"]["rows"] == 9 and "\nHm.<|end|>" in preview["example"] and preview["example"].count("⟦") == 1


def test_every_kind_of_run_has_a_page_and_they_overlay(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drillyard.sft(write_rows(tmp_path / "rows.jsonl", role_rows()), model=model, steps=2, out="sft")
    drillyard.fit(torch.nn.Linear(2, 1), (torch.ones(8, 2), torch.ones(8, 1)), loss="mse", epochs=2, out="fit")
    drillyard.evaluate(Echo, "expert", "random", episodes=40, out="eval")
    drillyard.train(Echo, model=model, algorithm="memory", smoke=True, out="memory")
    for name, words in {
        "sft": "held-out row",
        "fit": "training loss",
        "eval": "is better",
        "memory": "held-out tasks",
    }.items():
        assert words in Path(drillyard.report(name)["page"]).read_text().partition("</h1>")[0]
    assert main(["report", str(run), "sft", "fit", "eval", "memory"]) == 0
    differing = Path("report.html").read_text().partition("Options that differ")[2]
    assert "<td>algorithm</td>" in differing and "<td>memory</td>" in differing
    Path("mine.html").write_text("mine")
    with pytest.raises(InputError, match="no page of drillyard's"):
        drillyard.report(run, out="mine.html")


def test_a_run_under_way_has_a_page_and_no_verdict(quick, tmp_path):
    pages = []

    def rule(group):
        pages.append(Path(drillyard.report(quick["out"], out=tmp_path / "now.html")["page"]).read_text())
        return [0.0] * len(group)

    sizes = {"warm_start": 0, "tasks_per_step": 1, "steps": 3}
    drillyard.train(Echo, **quick | sizes, algorithm=rule)
    assert "not finished, and has taken 2 steps" in pages[-1] and "solved," in pages[-1] and "<polyline" in pages[-1]
    drillyard.resume(quick["out"], 5, algorithm=rule)
    assert "has taken 4 steps" in pages[-1]
