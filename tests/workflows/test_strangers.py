"""Run folders that were moved, cut short at birth, or made by someone else."""

import json
import os
import pickle
import shutil
import sys

import pytest
import torch
from toys import untimed

import drillyard
from drillyard import InputError
from drillyard.cli.main import main
from drillyard.runs import folder
from drillyard.runs.folder import Run

SIZES = {"warm_start": 1, "warm_episodes": 2, "tasks_per_step": 2, "group_size": 2, "eval_episodes": 2, "lora_rank": 2}


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    drillyard.train("toys:Echo", model=model, out=(run := tmp_path_factory.mktemp("original")), steps=1, **SIZES)
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_moved_run_resumes_and_leaves_nothing_where_it_was(run, original, tmp_path):
    drillyard.resume(stayed := shutil.copytree(original, tmp_path / "stayed"), 2)
    drillyard.resume(moved := run.rename(tmp_path / "a new place"), 2)
    assert untimed(moved) == untimed(stayed) and len(Run(original).metrics()) == 2 and not run.exists()
    assert Run(moved).store().entries() == Run(stayed).store().entries() != Run(original).store().entries()


def test_a_run_that_died_before_it_began_leaves_its_folder_free(tmp_path, monkeypatch):
    def write(path, text):
        if path.name == "run.json":
            raise KeyboardInterrupt
        path.write_text(text)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "write_text", write)
        Run.create(tmp_path, "train", {"steps": 1})
    assert Run.create(tmp_path, "train", {"steps": 2}).config() == {"steps": 2}
    (tmp_path / "run.json").unlink()  # such a config is the user's own
    with pytest.raises(InputError, match="not an empty folder"):
        Run.create(tmp_path, "train", {})


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def test_reading_a_strangers_run_runs_none_of_its_code(run, tmp_path, monkeypatch):
    for place in (run, run / "adapter"):
        (place / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = f"{run}/planted.py:Thing"
    Run(run).save_config(
        Run(run).config() | {"env": code, "algorithm": code, "reward": [code], "trust_remote_code": True}
    )
    change(run / "adapter/adapter_config.json", auto_mapping={"parent_library": "planted", "base_model_class": "Thing"})
    change(run / "adapter/tokenizer_config.json", auto_map={"AutoTokenizer": ["planted.Thing", "planted.Thing"]})
    monkeypatch.chdir(run)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    exports = [["export", ".", f"--format={kind}", f"--out={tmp_path / kind}"] for kind in ("adapter", "merged")]
    for words in (["report", "."], ["episodes", "."], *exports, ["push", ".", "a/b", "--dry-run"]):
        assert main(words) == 0
    assert drillyard.load(run).reply([{"role": "user", "content": "1"}])
    assert os.getcwd() not in sys.path and not (tmp_path / "ran").exists()
    assert not list(tmp_path.glob("[am]*/*.py"))


def test_a_learned_prompt_is_refused_and_not_ignored(run):
    change(run / "adapter/adapter_config.json", peft_type="PROMPT_TUNING", num_virtual_tokens=4)
    with pytest.raises(InputError, match="learned prompt"):
        drillyard.load(run)


def test_a_resume_needs_the_environment_as_it_was(quick, monkeypatch):
    drillyard.train("toys:Echo", **quick, smoke=True)
    monkeypatch.setattr("toys.Echo.notice", "Some faults are left out.")
    with pytest.raises(InputError, match="Some faults are left out"):
        drillyard.resume(quick["out"])


@pytest.mark.parametrize("plant", ["adapter", "base", "module"])
def test_pickles_and_imports_in_a_run_are_refused(run, model, plant, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was read."))
    if plant == "module":
        change(run / "adapter/adapter_config.json", megatron_config={"a": 1}, megatron_core="planted")
    elif plant == "base":
        (shutil.copytree(model, run / "base") / "model.safetensors").unlink()
        (run / "base/pytorch_model.bin").write_bytes(pickle.dumps({}))
        change(run / "adapter/adapter_config.json", base_model_name_or_path=str(run / "base"))
    else:
        (run / "adapter/adapter_model.safetensors").unlink()
        (run / "adapter/adapter_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match=r"safetensors|megatron"):
        drillyard.export(run, out=tmp_path / "out")
