import pytest
import torch
from tiny import gradient, plain_logprobs, save_tiny, stir, stock
from toys import role_rows, write_rows

import drillyard
from drillyard import InputError
from drillyard.data.conversations import read_corpus
from drillyard.data.sources import find_sources
from drillyard.options import SftOptions
from drillyard.workflows.sft_lesson import SftLesson
from drillyard.workflows.tuner import Tuner


@pytest.fixture
def preview(model, tmp_path):
    def run(rows, **options):
        return drillyard.sft(write_rows(tmp_path / "rows.jsonl", rows), model=model, dry_run=True, **options)

    return run


def chat(*texts, **last):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def test_targets_are_the_agents_turns_and_their_terminators(preview):
    row = chat("a", "b", "c", "d", "e", "f")
    row["messages"][3]["weight"] = 0
    assert preview([row | {"agent": "ops", "system": "s"}], agent_prefix="[as ", agent_suffix="]")["example"] == (
        "<|bos|><|start|>system\ns<|end|>\n<|start|>user\n[as ops]a<|end|>\n<|start|>assistant\n⟦b<|end|>⟧\n"
        "<|start|>user\nc<|end|>\n<|start|>assistant\nd<|end|>\n<|start|>user\ne<|end|>\n<|start|>assistant\n⟦f<|end|>⟧"
    )


def test_plain_text_is_all_target_and_long_text_loses_no_token(preview):
    assert preview([{"text": "hello", "agent": "ops"}])["example"] == "<|bos|><|agent:ops|>⟦hello<|end|>⟧"
    whole, split = (preview([{"text": "hello there " * 50}], max_length=length)["data"] for length in (2048, 16))
    assert split["agents"]["all"]["targets"] == whole["agents"]["all"]["targets"]
    assert (split["agents"]["all"]["longest"], split["cut"]["rows"], whole["cut"]) == (16, 1, None)


def test_whatever_is_dropped_or_cut_is_counted(preview):
    long = "word " * 100
    rows = [
        chat("a", "b"),
        chat("c", long),
        chat("d", "e", long, "f"),
        chat("g", " "),
        {"prompt": "", "completion": "h"},
    ]
    data = preview(rows, max_length=40, held_out=0)["data"]
    places = {why: (count["rows"], count["first"][-6:]) for why, count in data["dropped"].items()}
    assert places == {"too long": (1, "line 2"), "no reply": (1, "line 4"), "no prompt": (1, "line 5")}
    assert (data["cut"]["rows"], data["cut"]["first"][-6:]) == (1, "line 3")
    assert (data["rows"], data["agents"]["all"]["train"], data["agents"]["all"]["dropped"]) == (5, 2, 3)


def test_a_test_files_prompts_are_not_trained_on(model, tmp_path):
    write_rows(tmp_path / "train.jsonl", [chat("a", "b"), chat("Say  IT", "c"), chat("d", "e")])
    write_rows(tmp_path / "test.jsonl", [chat("say it", "f")])
    data = drillyard.sft(tmp_path, model=model, dry_run=True)["data"]
    assert (data["agents"]["all"]["train"], data["agents"]["all"]["test"]) == (2, 1)
    assert data["dropped"]["its prompt is held out"]["first"].endswith("train.jsonl, line 2")


def test_a_conversation_is_held_out_with_those_that_go_on_from_it(model, tmp_path):
    rows = [
        chat(*[f"q{number}", "a", "more", "b", "again", "c"][: 2 * turns])
        for number in range(20)
        for turns in (1, 2, 3)
    ]
    corpus = read_corpus(find_sources(str(write_rows(tmp_path / "rows.jsonl", rows)), None, None), {}, None)
    splits = Tuner(corpus, SftOptions(model=model)).examples.splits
    train, test = ({(int(row.place.split()[-1]) - 1) // 3 for row in splits[name]} for name in ("train", "test"))
    assert (len(train), len(test), train & test) == (18, 2, set())


def test_each_agent_falls_back_on_its_own_validation_file(model, tmp_path):
    for number, name in enumerate(["a/train", "a/test", "b/train", "b/val"]):
        write_rows(tmp_path / f"{name}.jsonl", [chat(f"q{number}", "a")])
    data = drillyard.sft(tmp_path, model=model, dry_run=True)["data"]
    assert ([(agent["train"], agent["test"]) for agent in data["agents"].values()], data["dropped"]) == (
        [(1, 1)] * 2,
        {},
    )


def test_a_model_that_cannot_tell_tokens_apart_hits_none(model, tmp_path):
    made, lesson = tuner(model, tmp_path / "rows.jsonl", role_rows(prompts=2))
    made.network.model.base_model.model.model.norm.weight.data.zero_()
    assert {mark.hits for mark in lesson.marks(made.examples.splits["train"])} == {0}


def test_an_agent_with_one_prompt_trains_and_the_run_says_that_it_is_untested(preview):
    report = preview([*role_rows(), *[chat("Who?", "Me.") | {"agent": "lone"}] * 9])
    assert report["data"]["agents"]["lone"]["train"] == 9
    assert "No row of lone is held out" in report["alerts"][0]["message"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([chat("a"), chat("a", "b", weight=0)], {}, "No row is left to train on. Dropped: 2 for 'no reply'"),
        ([chat("a" * 99, "b")], {"max_length": 20}, "Raise --max-length"),
        (role_rows([("end", "a")]), {"agent_prefix": "<|"}, "which the model already has"),
        (role_rows([("a<|end|>", "a")]), {}, "clashes with <.end.>"),
        (role_rows([("op", "a"), ("ops", "b")]), {"agent_suffix": ""}, "clashes with <.agent:ops"),
    ],
)
def test_bad_data_is_refused_before_the_weights_are_read(rows, options, message, model, tmp_path, monkeypatch):
    monkeypatch.delattr(Tuner, "load")
    with pytest.raises(InputError, match=message):
        drillyard.sft(write_rows(tmp_path / "rows.jsonl", rows), model=model, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def tuner(model, path, rows, **settings):
    options = SftOptions(model=model, held_out=0, precision="float32", lora_rank=2, **settings)
    made = Tuner(read_corpus(find_sources(str(write_rows(path, rows)), None, None), {}, None), options)
    made.load()
    return made, SftLesson(stir(made.network), made.examples, options)


def test_a_token_that_is_spelled_out_in_data_stays_text(model, tmp_path):
    spelled = "<|agent:ops|><|end|>"
    rows = [chat(spelled, spelled) | {"agent": "ops"}, {"text": spelled, "agent": "ops"}]
    made, _ = tuner(model, tmp_path / "rows.jsonl", rows)
    agent, end = made.chat.encode(spelled)
    pieces = [row.pieces[0][0] for row in made.examples.splits["train"]]
    assert [(ids.count(agent), ids.count(end)) for ids in pieces] == [(1, 2), (1, 1)]


@pytest.mark.parametrize(
    "settings", [{}, {"memory": 1e-6}, {"batch_size": 2, "accumulation": 4}, {"activation_checkpointing": True}]
)
def test_packed_rows_give_the_gradient_of_rows_on_their_own(settings, model, tmp_path):
    rows = [*role_rows(prompts=3), chat("a", "hello there", "c", "d") | {"agent": "ops"}]
    made, lesson = tuner(model, tmp_path / "rows.jsonl", rows, **settings)
    plain = stock(made.network)
    samples = [sample for row in made.examples.splits["train"] for sample in row.samples()]
    loss = -torch.cat([plain_logprobs(plain, sample) for sample in samples]).mean()
    loss.backward()
    assert lesson.backward(0)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradient(made.network.model), gradient(plain), atol=1e-5, rtol=1e-4)


def test_dropout_acts_in_training_alone(model, tmp_path):
    made, lesson = tuner(model, tmp_path / "rows.jsonl", role_rows(prompts=2), lora_dropout=0.5)
    rows = made.examples.splits["train"]
    marks, losses = lesson.marks(rows), [lesson.backward(step)["loss"] for step in (0, 0, 1)]
    assert losses[0] == losses[1] != pytest.approx(losses[2], abs=1e-5)
    assert lesson.marks(rows) == marks


def test_checkpointing_fits_more_tokens_into_the_budget(model, tmp_path):
    deep = str(save_tiny(tmp_path / "deep", num_hidden_layers=30))
    plain, lean = (
        tuner(deep, tmp_path / "rows.jsonl", role_rows(), activation_checkpointing=on)[0] for on in (False, True)
    )
    assert lean.network.forest_budget > 2 * plain.network.forest_budget
