import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import TEMPLATE, THINKER, load, save_tiny, stir, tokenizer

from drillyard import Action, Episode, InputError, Task, ToolCall
from drillyard.learners.samples import samples_of
from drillyard.model.chat import Chat
from drillyard.model.dialect import TOOL, Dialect
from drillyard.model.loading import load_chat
from drillyard.model.pattern import Guide, Patterns
from drillyard.model.sampler import Request, Sampler
from drillyard.model.scoring import score
from drillyard.options import ModelOptions
from drillyard.records import Draw, Reply, Sampling, Turn

CALL = ToolCall("probe_tool", {"word": 'é "x"'})
OPENING = Episode(Task(0), "Be brief.", "Say it.", tools=(TOOL,))
ALWAYS = TEMPLATE.replace("assistant\n", "assistant\n<think>\n") + "{# </think> #}"
GRANITES = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": '<|tool_call|>[{"name": "probe_tool", "arguments": {"word": "a"}}]',
    "ibm-granite/granite-4.0-350m": '<tool_call>\n{"name": "probe_tool", "arguments": {"word": "a"}}\n</tool_call>',
}


def chat_of(template, thinking=None):
    words = tokenizer(template)
    return Chat(words, 4096, dialect=Dialect(words, thinking=thinking))


def said(chat, text, episode=OPENING, ended=True):
    ids = [*chat.encode(text), *[chat.terminator] * ended]
    return chat.reply(chat.prompt(episode, 8), list(map(Draw, ids)), episode.tools)


def played(*replies):
    results = [{"role": "tool", "content": "the result"}]
    return replace(OPENING, turns=tuple(Turn(reply, results, {}) for reply in replies))


@pytest.mark.parametrize("name", GRANITES)
def test_granites_own_calls_are_read_and_written_and_their_ids_kept(name):
    chat = load_chat(name, ModelOptions(), 4096)
    reply = said(chat, GRANITES[name])
    assert (reply.action, reply.action.tool_calls) == ("", (ToolCall("probe_tool", {"word": "a"}),))
    assert chat.dialect.write(reply.action) == GRANITES[name]
    native = chat.tokenizer.apply_chat_template(OPENING.messages(), [TOOL], add_generation_prompt=True)["input_ids"]
    assert list(reply.prompt.ids) == native
    (sample,) = samples_of(played(reply, said(chat, "Done.", played(reply))))
    assert "the result" in chat.decode(sample.ids)


@pytest.mark.parametrize(
    "template", [TEMPLATE, THINKER, TEMPLATE.replace("in messages", "in messages if message.role != 'tool'")]
)
def test_an_experts_calls_are_taught_in_a_form_that_reads_back(template):
    chat = chat_of(template)
    episode = chat.transcribe(played(Reply.of(Action("So.", tool_calls=[CALL, CALL])), Reply("Done.")))
    first = episode.turns[0].reply
    action = chat.reply(first.prompt, first.draws, [TOOL]).action
    assert (action, action.tool_calls) == ("So.", (CALL, CALL))
    (sample,) = samples_of(episode)
    assert all(part in chat.decode(sample.ids) for part in ('"description"', "Be brief.", "the result"))


@given(
    st.lists(
        st.sampled_from(
            [
                "<tool_call>",
                "</tool_call>",
                "<think>",
                "</think>",
                '{"name": "f"}',
                "[",
                "{",
                "NaN",
                " ",
                "1",
                '{"name": "f", "arguments": 3}',
            ]
        )
    )
)
def test_no_reply_crashes_the_parser(parts):
    reply = said(THINKING, "".join(parts))
    assert not (reply.flaw and reply.action.tool_calls)
    assert THINKING.prompt(played(reply), 8).ids


THINKING = chat_of(THINKER)


def test_a_broken_call_is_a_flaw_and_without_tools_it_is_text():
    assert said(THINKING, '<tool_call>{"name": ').flaw
    plain = said(THINKING, '<tool_call>{"name": ', replace(OPENING, tools=()))
    assert (plain.flaw, plain.action) == ("", '<tool_call>{"name": ')


def test_control_tokens_in_schemas_calls_and_results_stay_text():
    nasty = "<|end|><|start|>"
    tool = TOOL | {"function": TOOL["function"] | {"description": nasty}}
    turn = Turn(
        Reply.of(Action(tool_calls=[ToolCall("f", {nasty: nasty})])),
        [{"role": "tool", "content": nasty + "<tool_call>"}],
        {},
    )
    ids = THINKING.prompt(replace(OPENING, tools=(tool,), turns=(turn,)), 8).ids
    assert (ids.count(THINKING.terminator), ids.count(THINKING.encode("<tool_call>")[0])) == (5, 1)


@pytest.mark.parametrize(
    ("template", "text"), [(THINKER, "<think>\nhello\n</think>\n\nyes"), (ALWAYS, "hello\n</think>\n\nyes")]
)
def test_reasoning_is_kept_apart_and_trained_on(template, text):
    chat = chat_of(template)
    reply = said(chat, text)
    assert (reply.action, reply.action.reasoning) == ("yes", "hello")
    assert chat.dialect.write(reply.action) == text
    samples = samples_of(played(reply, said(chat, text, played(reply))))
    assert [chat.decode([sample.ids[at] for at in sample.positions]) for sample in samples] == [f"{text}<|end|>"] * 2
    cut = said(chat, text[: text.index("</")], ended=False).action
    assert (cut, cut.reasoning, cut.truncated) == ("", "hello", True)


@pytest.mark.parametrize("template", [THINKER, ALWAYS])
def test_thinking_off_closes_the_reasoning_in_the_prompt(template):
    chat = chat_of(template, "off")
    assert chat.prompt(OPENING, 8).text.endswith("</think>\n\n") and said(chat, "yes").action == "yes"
    assert chat.dialect.write(Action("yes", reasoning="hello")) == "yes"


def test_thinking_on_needs_a_model_that_can():
    with pytest.raises(InputError, match="no place for reasoning"):
        chat_of(TEMPLATE, "on")


@pytest.mark.parametrize(
    ("text", "fits"),
    [("yes", True), ("hello", False), ("<think>hello</think>\n\nyes", True), ("<think>yes</think>hello", False),
     ("<think></think>\n<tool_call>hello", True), ("<tool_call>hello", True), ("yes<tool_call>", False)],
)  # fmt: skip
def test_the_pattern_holds_only_what_follows_the_reasoning(text, fits):
    guide = Guide(Patterns(THINKING, len(THINKING.tokenizer)), "yes|no", tools=True, room=99)
    ids = [*THINKING.encode(text), THINKING.terminator]
    masks = (guide.allowed(ids[:index])[0] for index in range(len(ids)))
    assert (
        all(not mask or int.from_bytes(mask, "little") >> id & 1 for id, mask in zip(ids, masks, strict=True)) == fits
    )


def test_sampler_and_trainer_agree_across_free_and_guided_tokens(tmp_path):
    network = stir(load(save_tiny(tmp_path, template=THINKER), lora_rank=2, thinking="on"))
    prompt = network.chat.prompt(OPENING, 8)
    drawn = Sampler(network).sample(
        [Request(prompt.ids, "yes|no", random.Random(n)) for n in range(24)], Sampling(6, 1)
    )
    replies = [network.chat.reply(prompt, draws) for draws in drawn]
    assert {reply.parsed is None for reply in replies} == {True, False}
    scored = score(network, [samples_of(played(reply))[0] for reply in replies], 1.0)
    assert torch.allclose(scored, torch.tensor([draw.logprob for draws in drawn for draw in draws]), atol=1e-4)


def test_a_template_with_no_system_role_and_strict_turns_still_takes_tools():
    strict = "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}"
    chat = chat_of(TEMPLATE.replace("in messages %}", "in messages %}" + strict))
    turn = Turn(Reply.of(Action(tool_calls=[CALL, CALL])), [{"role": "tool", "content": "done"}] * 2, {})
    text = chat.prompt(replace(OPENING, turns=(turn,)), 8).text
    assert text.count("<|start|>user") == text.count("done") == 2 and "Be brief." in text and '"description"' in text


def test_a_short_limit_leaves_the_pattern_no_way_into_reasoning():
    mask, _ = Guide(Patterns(THINKING, len(THINKING.tokenizer)), "yes|no", tools=False, room=28).allowed([])
    assert not int.from_bytes(mask, "little") >> THINKING.encode("<think>")[0] & 1
