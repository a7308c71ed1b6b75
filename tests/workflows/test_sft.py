import io
import json
import signal
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tiny import load, save_tiny
from toys import role_rows, untimed, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import drillyard
from drillyard import InputError
from drillyard.cli.main import main
from drillyard.model.forest import Forest
from drillyard.model.network import Network
from drillyard.workflows.sft_lesson import SftLesson

QUICK = {"steps": 3, "lora_rank": 2, "learning_rate": 0.02, "precision": "float32", "warmup": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", role_rows())


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("sft")
    drillyard.sft(data, model=model, out=out, **QUICK | {"steps": 80, "lora_rank": 8})
    return out


def logits(network, ids):
    forest = Forest()
    with torch.no_grad():
        return network.logits(network.hidden(forest, [forest.grow(ids)]))


def test_the_report_shows_that_each_agent_learned_through_its_token(run):
    report = json.loads((run / "report.json").read_text())
    assert report["agent_tokens"] == {"coder": "<|agent:coder|>", "ops": "<|agent:ops|>"}
    for agent in ("ops", "coder"):
        before, after, swapped = (report[key]["agents"][agent] for key in ("before", "after", "swapped"))
        assert after["loss"] < min(before["loss"], swapped["loss"])
        assert before["accuracy"] < after["accuracy"] == 1
    assert report["change"]["interval"][1] < 0 < report["swapped_change"]["interval"][0]
    assert 0 < report["parameters"]["trainable"] < report["parameters"]["total"]
    assert min(report["throughput"].values()) > 0
    assert min(report["time"][part] for part in ("forward", "backward", "optimizer")) > 0
    page = (run / "report.html").read_text()
    assert "It learned" in page
    assert "&lt;|agent:ops|&gt;" in page


def test_chat_answers_as_the_agent(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nSay the word 77\n"))
    assert main(["chat", str(run), "--agent", "coder"]) == 0
    assert capsys.readouterr().out == "no\n"
    assert drillyard.load(run, agent="ops").reply("Say the word 77") == {"role": "assistant", "content": "yes"}
    assert main(["chat", str(run)]) == main(["chat", str(run), "--agent", "opz"]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "drillyard: This model plays several agents. Choose one with --agent: coder, ops.",
        "drillyard: Unknown agent 'opz'. Did you mean 'ops'?",
    ]


def test_rewards_go_on_from_an_agent(run, quick):
    del quick["lora_rank"]
    drillyard.train("toys:Echo", **quick | {"model": run}, agent="ops", warm_start=1)
    network = load(quick["out"] / "adapter")
    prompt = network.chat.prompt(drillyard.Episode.of([{"role": "user", "content": "1"}]), 1)
    assert "user\n<|agent:ops|>1" in prompt.text
    first, second = (load_file(folder / "adapter" / "adapter_model.safetensors") for folder in (run, quick["out"]))
    assert first.keys() == second.keys()
    assert all(not torch.equal(first[name], second[name]) for name in first)
    assert drillyard.resume(quick["out"], steps=5)["steps"] == 5


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {"tie_word_embeddings": False}, {}),
        ("llama", {"vocab_size": 400}, {"lora_dropout": 0.1, "lora_alpha": 7, "lora_targets": "q_proj,mlp"}),
        ("gemma3_text", {"head_dim": 8}, {}),
        ("phi", {}, {"lora_bias": "lora_only"}),
        ("gpt2", {}, {}),
        ("granitemoe", {"num_local_experts": 4, "embedding_multiplier": 3.0}, {}),
        ("granitemoe", {"num_local_experts": 4}, {"lora_targets": "experts,q_proj"}),
    ],
)
def test_live_reloaded_and_merged_logits_agree(family, changes, options, data, tmp_path, monkeypatch):
    base, live, save = save_tiny(tmp_path / "base", family, **changes), [], Network.save
    monkeypatch.setattr(Network, "save", lambda self, folder: (live.append(self), save(self, folder)))
    drillyard.sft(data, model=base, out=tmp_path / "run", **QUICK | options)
    adapter = tmp_path / "run" / "adapter"
    words = AutoTokenizer.from_pretrained(adapter)
    ids = words.apply_chat_template([{"role": "user", "content": "<|agent:ops|>hello"}])["input_ids"]
    agents = words.convert_tokens_to_ids(["<|agent:coder|>", "<|agent:ops|>"])
    assert agents[1] in ids

    plain = AutoPeftModelForCausalLM.from_pretrained(adapter)
    expected = logits(live[0], ids)
    torch.testing.assert_close(logits(load(adapter, agent="ops"), ids), expected)
    torch.testing.assert_close(plain(torch.tensor([ids])).logits[0], expected, atol=1e-4, rtol=0)
    merged = plain.merge_and_unload()
    torch.testing.assert_close(merged(torch.tensor([ids])).logits[0], expected, atol=1e-4, rtol=0)

    original = AutoModelForCausalLM.from_pretrained(base)
    for end in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(*(getattr(model, end)().weight[: agents[0]] for model in (merged, original)))
    for rows in (layer for layer in live[0].model.modules() if hasattr(layer, "trainable_tokens_original")):
        assert (rows.trainable_tokens_delta["default"] != rows.trainable_tokens_original["default"]).any(1).all()
    assert sum("trainable_tokens" in name for name in live[0].trainable) == 2 - original.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("targets", "words"), [(None, "routers and fused experts stay frozen"), ("experts", "on experts")]
)
def test_routers_stay_frozen_and_the_run_says_what_trains(targets, words, data, tmp_path, capsys):
    base = save_tiny(tmp_path / "base", "granitemoe", num_local_experts=4)
    drillyard.sft(data, model=base, out=tmp_path / "run", lora_targets=targets, **QUICK)
    assert words in capsys.readouterr().err
    merged = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter").merge_and_unload().state_dict()
    original = AutoModelForCausalLM.from_pretrained(base).state_dict()
    same = {name: torch.equal(merged[name], weight) for name, weight in original.items()}
    assert [same[name] for name in same if "router" in name] == [True, True]
    assert [same[name] for name in same if "experts" in name] == [not targets] * 4
    with pytest.raises(InputError, match="routers stay frozen"):
        drillyard.sft(data, model=base, out=tmp_path / "other", lora_targets="router")


def test_token_rows_train_in_float32_beside_bfloat16_weights(model, data, tmp_path):
    drillyard.sft(data, model=model, out=tmp_path, **QUICK | {"precision": "bfloat16"})
    assert {weight.dtype for weight in load_file(tmp_path / "adapter" / "adapter_model.safetensors").values()} == {
        torch.float32
    }


def test_a_later_run_adds_an_agent_and_starts_from_the_earlier_ones(run, tmp_path):
    more = write_rows(tmp_path / "more.jsonl", role_rows([("new", "hello")]))
    drillyard.sft(more, model=run, out=tmp_path / "run", steps=1, learning_rate=1e-12, precision="float32")
    old, new = (load(folder / "adapter", agent="ops") for folder in (run, tmp_path / "run"))
    ids = old.chat.encode("<|agent:ops|>hello<|agent:coder|>")
    assert list(new.chat.agents) == ["coder", "ops", "new"]
    torch.testing.assert_close(logits(new, ids)[:, :-1], logits(old, ids))


def test_data_without_agents_is_ordinary_fine_tuning(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(n), "completion": "yes"} for n in range(30)])
    report = drillyard.sft(rows, model=model, out=tmp_path / "run", **QUICK)
    assert report["after"]["loss"] < report["before"]["loss"]
    assert (report["agent_tokens"], report["swapped"]) == ({}, None)
    assert len(load(tmp_path / "run" / "adapter").chat.tokenizer) == len(AutoTokenizer.from_pretrained(model))
    with pytest.raises(InputError, match="has no agents"):
        drillyard.load(tmp_path / "run", agent="ops")


def test_full_fine_tuning_keeps_its_agents(model, data, tmp_path):
    drillyard.sft(data, model=model, out=tmp_path, full=True, steps=60, learning_rate=0.01)
    assert [drillyard.load(tmp_path, agent=name).reply("Say the word 77")["content"] for name in ("ops", "coder")] == [
        "yes",
        "no",
    ]


def test_a_stopped_run_resumes_bit_for_bit(model, tmp_path, monkeypatch, capsys):
    data = write_rows(tmp_path / "rows.jsonl", role_rows())
    options = QUICK | {"model": model, "steps": 9, "lora_dropout": 0.2, "eval_every": 2, "schedule": "cosine"}
    options |= {"warmup": 3, "batch_size": 10, "balance": True}
    drillyard.sft(data, out=tmp_path / "whole", **options)

    backward = SftLesson.backward
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=r"saved at step 5.*drillyard resume"):
        patch.setattr(
            SftLesson, "backward", lambda *a: (a[1] == 4 and signal.raise_signal(signal.SIGINT), backward(*a))[1]
        )
        drillyard.sft(data, out=tmp_path / "parts", **options)
    assert main(["resume", str(tmp_path / "parts")]) == 0
    assert "Kept the weights of step" in capsys.readouterr().out
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    first, second = (
        (tmp_path / name / "adapter" / "adapter_model.safetensors").read_bytes() for name in ("whole", "parts")
    )
    assert first == second

    assert drillyard.resume(tmp_path / "parts", steps=11)["steps"] == 11
    write_rows(data, role_rows(prompts=21))
    with pytest.raises(InputError, match="has changed since the run began"):
        drillyard.resume(tmp_path / "parts")


def test_a_runs_config_repeats_it(run, tmp_path):
    drillyard.sft(config=run / "config.toml", out=tmp_path)
    assert untimed(tmp_path) == untimed(run)


def test_a_dry_run_writes_nothing(model, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        main(
            [
                "sft",
                str(data),
                f"--model={model}",
                "--dry-run",
                "--columns=prompt=instruction",
                "--columns=output=response",
            ]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert "⟦yes<|end|>⟧" in shown
    assert ["ops", "18", "2", "0", "18"] in [line.split()[:5] for line in shown.splitlines()]
    assert not any(tmp_path.iterdir())
