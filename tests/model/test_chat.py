from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import TEMPLATE, tokenizer

from drillyard import Episode, InputError, Task
from drillyard.learners.samples import samples_of
from drillyard.model.chat import Chat
from drillyard.records import Draw, Reply, Turn

CHAT = Chat(tokenizer(), 4096)
BOS, START, END = 0, 1, 2


def episode(*texts, system="Guess my number."):
    turns = tuple(Turn(Reply(action), seen, {}) for action, seen in zip(texts[1::2], texts[2::2], strict=True))
    return Episode(Task(0), system, texts[0], turns=turns)


def targets(chat, samples):
    return chat.tokenizer.decode([sample.ids[position] for sample in samples for position in sample.positions])


def test_a_prompt_is_what_transformers_renders_with_one_bos():
    played = episode("Your guess?", "5", "Higher.")
    ids = CHAT.prompt(played, 8).ids
    assert list(ids) == CHAT.tokenizer.apply_chat_template(played.messages(), add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1


def test_targets_are_the_agents_text_and_its_terminator_where_pad_is_eos():
    assert CHAT.tokenizer.pad_token == CHAT.tokenizer.eos_token
    samples = samples_of(CHAT.transcribe(episode("Your guess?", "five", "Higher.", "seven", "Right.")))
    assert len(samples) == 1
    assert targets(CHAT, samples) == "five<|end|>seven<|end|>"


def test_the_ids_trained_are_the_ids_sampled():
    letters = [CHAT.encode(letter)[0] for letter in "hello"]
    assert len(CHAT.encode("hello")) < len(letters)
    played = episode("Say it.")
    for _ in range(2):
        reply = CHAT.reply(CHAT.prompt(played, 8), [Draw(token) for token in [*letters, END]])
        played = replace(played, turns=(*played.turns, Turn(reply, "Again.", {})))
    (sample,) = samples_of(played)
    assert [sample.ids[position] for position in sample.positions] == [*letters, END] * 2


def test_a_template_that_rewrites_earlier_turns_branches():
    chat = Chat(tokenizer(TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")), 4096)
    played = chat.transcribe(episode("Go.", "hmm</think>5", "Higher.", "so</think>7", "Right."))
    first, second = samples_of(played)
    assert targets(chat, [first, second]) == "hmm</think>5<|end|>so</think>7<|end|>"
    assert "hmm" not in chat.tokenizer.decode(second.ids)


@given(st.lists(st.sampled_from(["<|end|>", "<|start|>", "<|bos|>", "<", "|end|>", "a", "\n", "\ufdd0"])).map("".join))
def test_spelled_out_control_tokens_stay_text(text):
    ids = CHAT.prompt(episode(text, text, text, system=f"s{text}"), 8).ids
    assert [token for token in ids if token <= END] == [BOS, *[START, END] * 4, START]
    assert CHAT.tokenizer.decode(ids).count(text.replace("\ufdd0", "")) >= 4


def test_old_turns_go_whole_and_the_instructions_stay():
    played = episode("The task.", *(text for turn in range(9) for text in (f"act{turn}", f"seen{turn}")))
    chat = Chat(tokenizer(), 110)
    prompt = chat.prompt(played, 10)
    assert 0 < prompt.dropped < 9
    assert len(prompt.ids) <= 100
    assert "Guess my number." in prompt.text and "The task." in prompt.text
    kept = [(f"act{turn}" in prompt.text, f"seen{turn}" in prompt.text) for turn in range(9)]
    assert kept == [(turn >= prompt.dropped,) * 2 for turn in range(9)]


def test_a_task_that_does_not_fit_is_an_error():
    with pytest.raises(InputError, match="context holds 30"):
        Chat(tokenizer(), 30).prompt(episode("long " * 30), 4)


def test_text_that_is_not_unicode_is_still_read():
    assert CHAT.encode("caf\udce9") == CHAT.encode("caf?")
