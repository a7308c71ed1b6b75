import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tiny import THINKER, save_tiny
from toys import Echo, role_rows, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import drillyard
from drillyard import DrillyardError, InputError, Step
from drillyard.cli.main import main
from drillyard.model import exporting
from drillyard.model.loading import load_chat
from drillyard.options import ModelOptions
from drillyard.records import Action, ToolCall
from drillyard.runs.manner import Manner

SYSTEM = 'Say the digit. It\'s {{ not }} a \\ """template""".'


class Quoted(Echo):
    system = SYSTEM


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    sizes = {"steps": 1, "warm_start": 12, "eval_episodes": 6, "group_size": 2, "warm_learning_rate": 0.02}
    return Path(drillyard.train(Quoted, model=model, **sizes, out=tmp_path_factory.mktemp("runs") / "run")["run"])


def greedy(folder, text, **loading):
    words = AutoTokenizer.from_pretrained(folder, **loading)
    prompt = words.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = AutoModelForCausalLM.from_pretrained(folder, **loading).generate(**prompt, max_new_tokens=8, do_sample=False)
    return words.decode(ids[0, prompt["input_ids"].shape[1] :]).removesuffix("<|end|>")


def test_load_has_the_prompt_and_pattern_of_training_and_imports_no_environment(run):
    speaker = drillyard.load(run)
    assert (speaker.manner.system, speaker.manner.pattern) == (SYSTEM, "[1-3]")
    with ThreadPoolExecutor(4) as pool:
        replies = [reply["content"] for reply in pool.map(speaker.reply, ["hello", "1", "2", "3"] * 3)]
    assert set(replies) <= set("123") and replies == replies[:4] * 3
    assert speaker.reply("1", pattern="yes|no")["content"] in ("yes", "no")
    example = re.search(r"```python\n(.*?)```", (run / "adapter/README.md").read_text(), re.DOTALL)[1]
    example += "import sys; assert not [name for name in sys.modules if 'toys' in name or 'envs.devops' in name]"
    assert (
        subprocess.run([sys.executable, "-c", example], cwd=run / "adapter", capture_output=True, check=True)
        .stdout.strip()
        .isdigit()
    )


def test_what_differed_from_task_to_task_is_not_kept(quick):
    class Varied(Echo):
        def reset(self, task):
            self.system, self.action_pattern = f"Task {task.seed}", f"[1-{3 + task.seed % 2}]"
            return super().reset(task)

    manner = drillyard.load(
        drillyard.train(Varied, **quick | {"steps": 1, "eval_episodes": 0}, warm_start=0)["run"]
    ).manner
    assert (manner.system, manner.pattern) == ("", None)


def test_the_card_has_the_result_and_no_path(run, model):
    text = (run / "adapter/README.md").read_text()
    assert re.search(r"solved \[\d+%, \d+%\] of 6 tasks", text) and "learning_rate" in text and "Quoted" in text
    assert str(Path(model).parent) not in text and "could not be looked up" in text


def test_a_merged_model_answers_as_the_run_does_with_no_system_message(run, tmp_path):
    assert main(["export", str(run), "--format=merged", f"--out={tmp_path}/new/merged"]) == 0
    speaker = drillyard.load(run, pattern=False, max_new_tokens=8, precision="float32")
    assert [greedy(tmp_path / "new/merged", text) for text in "123"] == [
        speaker.reply(text)["content"] for text in "123"
    ]
    assert drillyard.load(tmp_path / "new/merged").manner.pattern == "[1-3]"


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("qwen3", {"head_dim": 16})],
)
@pytest.mark.parametrize("format", ["adapter", "merged", "ollama"])
def test_agents_come_along_in_every_format(family, changes, format, tmp_path):
    base, data = save_tiny(tmp_path / "base", family, **changes), write_rows(tmp_path / "rows.jsonl", role_rows())
    drillyard.sft(data, model=base, steps=3, learning_rate=0.02, out=tmp_path / "run")
    result = drillyard.export(tmp_path / "run", format=format, out=tmp_path / "out")
    assert result["difference"] < 0.01 and "<\\|agent:ops\\|>" in (tmp_path / "out/README.md").read_text()
    if format == "ollama":
        assert (
            "<|agent:ops|>" in gguf.GGUFReader(tmp_path / "out/model.gguf").fields["tokenizer.ggml.tokens"].contents()
        )
        assert 'PARAMETER stop "<|end|>"' in (tmp_path / "out/Modelfile").read_text()
    else:
        replies = (
            drillyard.load(tmp_path / name, agent="ops", max_new_tokens=4, precision="float32").reply("Hi")
            for name in ("run", "out")
        )
        assert next(replies) == next(replies)


@pytest.mark.parametrize("native", [True, False])
def test_tools_come_along(native, quick, tmp_path):
    class Waver(Echo):
        tools = ({"name": "wave", "description": "With a {hand}."},)

        def step(self, action):
            return Step([], done=True)

    base = {"model": save_tiny(tmp_path / "base", template=THINKER)} if native else {}
    drillyard.train(Waver, **quick | base | {"steps": 1, "eval_episodes": 0}, warm_start=0)
    drillyard.export(quick["out"], format="ollama", out=tmp_path / "out")
    template = gguf.GGUFReader(tmp_path / "out/model.gguf").fields["tokenizer.chat_template"].contents()
    assert "With a {hand}." in template and ".ToolCalls" in (tmp_path / "out/Modelfile").read_text()
    assert json.loads((tmp_path / "out/manner.json").read_text())["tools"][0]["function"]["name"] == "wave"

    drillyard.export(quick["out"], format="merged", out=tmp_path / "merged")
    tools, call = Manner.read(tmp_path / "merged").tools, ToolCall("wave", {"hand": "é"})
    messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "1"}]
    messages += [Action("So", tool_calls=[call, call]).message(), *[{"role": "tool", "content": "Done."}] * 2]
    render = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").apply_chat_template
    expected = load_chat(str(quick["out"] / "adapter"), ModelOptions(), 999).render(messages, tools, True)
    assert render(messages, tools=list(tools), add_generation_prompt=True, tokenize=False) == expected


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_an_export_that_differs_leaves_nothing(format, run, tmp_path, monkeypatch):
    def careless(*arguments):
        model = load(*arguments)
        with torch.no_grad():
            next(weight for name, weight in model.named_parameters() if "v_proj.lora_B" in name).zero_()
        return model

    load = exporting.load_model
    monkeypatch.setattr(exporting, "load_model", careless)
    with pytest.raises(DrillyardError, match="differ from the run's"):
        drillyard.export(run, format=format, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_run_without_a_manner_file_still_exports_its_system_prompt(run, tmp_path):
    shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("manner.json"))
    drillyard.export(tmp_path / "old", format="adapter", out=tmp_path / "out")
    assert drillyard.load(tmp_path / "out").manner == drillyard.load(run).manner


def test_thinking_off_lasts_through_further_training_and_a_merge(quick, tmp_path):
    brief = quick | {"steps": 1, "eval_episodes": 0, "warm_start": 0}
    drillyard.train(Echo, **brief | {"model": save_tiny(tmp_path / "base", template=THINKER)}, thinking="off")
    drillyard.train(Echo, **brief | {"model": quick["out"], "out": tmp_path / "more"})
    drillyard.export(tmp_path / "more", out=tmp_path / "out")
    render = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template
    assert "</think>" in render([{"role": "user", "content": "1"}], tokenize=False, add_generation_prompt=True)


def test_what_cannot_be_exported_is_refused(run, quick, tmp_path):
    with pytest.raises(InputError, match="not an empty folder"):
        drillyard.export(run, out=run.parent)
    shutil.copytree(run, tmp_path / "cut", ignore=shutil.ignore_patterns("report.json"))
    with pytest.raises(InputError, match="not finished"):
        drillyard.export(tmp_path / "cut", out=tmp_path / "out")
    drillyard.train(Echo, **quick | {"model": save_tiny(tmp_path / "base", "granite"), "steps": 1}, warm_start=0)
    with pytest.raises(InputError, match="convert_hf_to_gguf"):
        drillyard.export(quick["out"], format="gguf", out=tmp_path / "out")
