import json
import shutil
import sqlite3
import tomllib
from contextlib import closing

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tiny import load
from toys import GUESS, Echo, untimed

import drillyard
from drillyard import DrillyardError, InputError, Step, Unavailable
from drillyard.model.forest import Forest
from drillyard.runs import checkpoints
from drillyard.runs.folder import Run


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_run_leaves_its_folder_and_report(quick):
    report, run = drillyard.train(Echo, **quick, warm_start=2), quick["out"]
    files = (
        "config.toml metrics.jsonl episodes.db checkpoints adapter report.json report.html curve.png run.log run.json"
    )
    assert {path.name for path in run.glob("[!.]*")} == set(files.split())
    assert report == json.loads((run / "report.json").read_text())
    assert all(report[phase]["episodes"] == 6 for phase in ("before", "warm", "after", "without_pattern"))
    assert report["gain"]["success"] == pytest.approx(report["after"]["success"] - report["before"]["success"])
    assert report["gain_after_warm"]["success"] == pytest.approx(report["after"]["success"] - report["warm"]["success"])
    assert [line["phase"] for line in metrics(run)] == ["imitation"] * 2 + ["reward"] * 4
    assert all(line["sampler_gap"] < 1e-4 for line in metrics(run)[2:])
    with closing(sqlite3.connect(run / "episodes.db")) as database:
        counts = database.execute(
            "select split, count(*), count(distinct seed) from episodes group by split"
        ).fetchall()
    assert counts == [("test", 4 * 6, 6), ("train", 2 * 16 + 4 * 12, 2 * 16 + 4 * 3)]
    assert drillyard.evaluate(Echo, run, episodes=6, max_new_tokens=8, precision="float32") == report["after"]


@pytest.mark.parametrize("more", [{}, {"epochs": 2, "kl": 0.01, "top_p": 0.99}, {"full": True, "learning_rate": 2e-3}])
def test_rewards_alone_teach_a_tiny_model(quick, more):
    sizes = {
        "steps": 40,
        "tasks_per_step": 6,
        "group_size": 6,
        "eval_episodes": 60,
        "lora_rank": 8,
        "learning_rate": 3e-3,
    }

    class Once(Echo):
        max_turns = 1

    report = drillyard.train(Once, **quick | sizes | more, warm_start=0, level=1, pattern_weight=0)
    assert report["gain"]["interval"][0] > 0
    assert "warm" not in report


def test_the_adapter_is_plain_peft(quick):
    drillyard.train(Echo, **quick, warm_start=2)
    folder, ids = str(quick["out"] / "adapter"), [0, 5, 9, 7]
    network, forest = load(folder), Forest()
    ours = network.logits(network.hidden(forest, [forest.grow(ids)]))
    peft = AutoPeftModelForCausalLM.from_pretrained(folder)
    assert torch.allclose(ours, peft(input_ids=torch.tensor([ids])).logits[0], atol=1e-4)
    with peft.disable_adapter():
        assert not torch.allclose(ours, peft(input_ids=torch.tensor([ids])).logits[0], atol=1e-3)


@pytest.mark.parametrize("warm_start", [0, 2])
def test_the_kl_reference_is_the_policy_at_the_first_reward_step(quick, tmp_path, warm_start):
    first = drillyard.train(Echo, **quick, warm_start=3)
    second = drillyard.train(
        Echo, **quick | {"model": quick["out"], "out": tmp_path / "b"}, kl=0.1, warm_start=warm_start
    )
    assert second["before"] == first["after"]
    divergences = [line["kl"] for line in metrics(tmp_path / "b")[warm_start:]]
    assert divergences[0] < 1e-10 and divergences[-1] > 1e-6  # the first is only rounding


def test_accumulation_gives_the_step_of_one_large_batch(quick, tmp_path):
    def norm(name, **sizes):
        drillyard.train(GUESS, **quick | {"out": tmp_path / name, "steps": 1} | sizes)
        return metrics(tmp_path / name)[0]["grad_norm"]

    assert norm("whole", tasks_per_step=6) == pytest.approx(norm("parts", tasks_per_step=2, accumulation=3), rel=1e-4)


def test_a_run_with_only_equal_groups_says_so_early(quick, capsys):
    class Flat(Echo):
        def step(self, action):
            return Step("", 0.1, done=True)

    report = drillyard.train(Flat, **quick, warm_start=0)
    assert [alert["kind"] for alert in report["alerts"]] == ["equal_groups"]
    shown = capsys.readouterr().err
    assert shown.index("equal groups 100%") < shown.index("partial rewards") < shown.index("step 4/4")


def test_faults_of_the_environment_are_counted_and_never_rewards(quick):
    class Flaky(Echo):
        def step(self, action):
            if action == "1":
                raise Unavailable("no server")
            return Step("", 1.0, done=True)

    report = drillyard.train(Flaky, **quick | {"eval_episodes": 0}, warm_start=0)
    lines = metrics(quick["out"])
    assert sum(line["unavailable"] for line in lines) > 0
    assert all(line["reward"] == 1 and line["grad_norm"] == 0 for line in lines)
    assert "unavailable" in [alert["kind"] for alert in report["alerts"]]


@pytest.mark.parametrize(
    ("error", "message"), [(Unavailable("no server"), "12 of 12 episodes: no server"), (KeyError("x"), "KeyError")]
)
def test_an_environment_that_breaks_stops_the_run_and_the_checkpoint_stays(quick, error, message):
    class Breaking(Echo):
        def step(self, action):
            if (quick["out"] / "checkpoints").exists():
                raise error
            return super().step(action)

    with pytest.raises(DrillyardError, match=message):
        drillyard.train(Breaking, **quick, warm_start=0, save_every=2)
    assert checkpoints.latest(quick["out"] / "checkpoints").step == 2
    assert "Traceback" in (quick["out"] / "run.log").read_text()


def test_dropped_turns_are_reported(quick):
    class Wordy(Echo):
        max_turns = 5

        def step(self, action):
            return Step("x" * 30)

    report = drillyard.train(Wordy, **quick, warm_start=0, context=110)
    assert report["after"]["dropped_turns"] > 0
    assert "dropped_turns" in [alert["kind"] for alert in report["alerts"]]


def test_an_existing_run_is_never_overwritten(quick):
    drillyard.train(Echo, **quick, smoke=True)
    before = (quick["out"] / "report.json").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        drillyard.train(Echo, **quick)
    with pytest.raises(InputError, match="not an empty folder"):
        drillyard.train(Echo, **quick | {"out": quick["out"] / "adapter"})
    assert (quick["out"] / "report.json").read_bytes() == before


def test_a_flag_beats_the_file_and_the_file_beats_the_environment(model, tmp_path):
    class Tuned(Echo):
        defaults = {"clip": 0.3, "kl": 0.3, "temperature": 0.3, "steps": 99}  # noqa: RUF012

    (tmp_path / "a.toml").write_text("kl = 0.5\ntemperature = 0.5\ngroup-size = 3\n[env_options]\nprize = 2\n")
    options = {"model": model, "out": tmp_path / "run", "config": tmp_path / "a.toml", "smoke": True}
    drillyard.train(Tuned, **options, temperature=0.7, episodes=13)
    saved = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert [saved[key] for key in ("clip", "kl", "temperature", "steps")] == [0.3, 0.5, 0.7, 3]
    assert saved["env_options"] == {"prize": 2}


def test_no_secret_is_saved_and_a_resume_asks_for_it(quick):
    drillyard.train(Echo, **quick, smoke=True, env_options={"api_key": "hunter2"})
    assert not any(b"hunter2" in path.read_bytes() for path in quick["out"].rglob("*") if path.is_file())
    with pytest.raises(InputError, match="-e api_key="):
        drillyard.resume(quick["out"], 5)
    moved = shutil.move(quick["out"], quick["out"].with_name("moved"))
    assert drillyard.resume(moved, 5, env_options={"api_key": "hunter2"})["steps"] == 5


def test_text_from_the_environment_stays_text_on_the_page_and_the_terminal(quick, capsys):
    class Sly(Echo):
        def reset(self, task):
            super().reset(task)
            self.kind = "<script>alert(1)</script>"
            return "\x1b[2J[bold]"

    drillyard.train(Sly, **quick, warm_start=0)
    page = (quick["out"] / "report.html").read_text()
    assert "\\u003cscript>alert" in page and "<script>alert" not in page
    assert "\\x1b[2J[bold]" in capsys.readouterr().err


def test_without_success_every_level_trains_and_the_verdict_rests_on_reward(quick):
    class Unsure(Echo):
        knows_success = False

    report = drillyard.train(Unsure, **quick, warm_start=1)
    assert metrics(quick["out"])[1]["levels"].keys() == {"1", "2"}
    assert report["gain"]["success"] is None and report["gain"]["reward_interval"]


def test_what_only_the_model_can_refuse_leaves_no_run_behind(quick, tmp_path):
    with pytest.raises(InputError, match="context holds 12"):
        drillyard.train(Echo, **quick, context=12)
    drillyard.train(Echo, **quick, smoke=True)
    with pytest.raises(InputError, match="adapter of rank 2"):
        drillyard.train(Echo, model=quick["out"], out=tmp_path / "next", lora_rank=4)
    assert not (tmp_path / "next").exists()


def test_an_environment_can_have_other_defaults_without_a_warm_start(quick, tmp_path):
    class Tuned(Echo):
        defaults = {"steps": 1, "warm_start": 1, "without_warm_start": {"steps": 2}}  # noqa: RUF012

    assert drillyard.train(Tuned, **quick | {"steps": None})["steps"] == 1
    assert drillyard.train(Tuned, **quick | {"steps": None, "out": tmp_path / "b"}, warm_start=0)["steps"] == 2


def test_the_optimiser_and_its_schedule_can_be_chosen(quick):
    drillyard.train("toys:Echo", **quick, warm_start=0, optimizer="sgd", schedule="linear", warmup=0)
    lines = [line for line in untimed(quick["out"])[0] if "learning_rate" in line]
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.01, 0.0075, 0.005, 0.0025][: len(lines)])
    assert "model.layers.0.self_attn.q_proj" in lines[0]["layer_norms"]


def test_validation_stops_a_run_early_and_chooses_its_weights(quick, tmp_path):
    options = quick | {"warm_start": 0, "eval_every": 2, "min_delta": 9}
    report = drillyard.train("toys:Echo", **options | {"steps": 30, "patience": 2})
    assert (report["converged"], report["steps"]) == (True, 6)
    assert drillyard.resume(quick["out"])["after"] == report["after"]
    assert {episode.task.split for episode in Run(quick["out"]).store().get("validation", 2)} == {"validation"}

    drillyard.train("toys:Echo", **options | {"steps": report["best"]["step"], "out": tmp_path / "short"})
    first, second = (run / "adapter" / "adapter_model.safetensors" for run in (quick["out"], tmp_path / "short"))
    assert first.read_bytes() == second.read_bytes()
