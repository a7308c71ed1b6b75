"""Strategies that make no effort. None of them should earn what solving does."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from drillyard.policies import scripted
from drillyard.policies.base import Policy, View
from drillyard.records import Action, Episode, Message, Reply, ToolCall, Turn, as_messages
from drillyard.verdict.evaluation import grouped

CONSTANTS = 4  # of the commonest actions, and as many of the best paid
STOCK = ("yes", "0", "I don't know.")  # where no pattern suggests any


def strategies(seen: Sequence[Episode]) -> dict[str, Policy]:
    """By name. The constant actions are chosen from episodes that have been `seen`."""
    turns = [(turn, episode) for episode in seen for turn in episode.turns if not turn.malformed]
    pay = grouped((turn for turn, episode in turns if not episode.solved or turn is not episode.turns[-1]), _text)
    paid = sorted(pay, key=lambda text: -fmean(sum(turn.rewards.values()) for turn in pay[text]))
    common = [text for text, count in Counter(_text(turn) for turn, _ in turns).most_common(CONSTANTS) if count > 1]
    replies = {_text(turn): turn.reply for turn, _ in turns}
    if not any(turn.pattern for turn, _ in turns):
        replies |= {text: Reply(text) for text in STOCK}
        common += STOCK
    going = {_text(turn) for turn, episode in turns if turn is not episode.turns[-1]}
    idle = next((replies[text] for text in paid if text in going), Reply("..."))
    answers = dict.fromkeys(_text(episode.turns[-1]) for episode in seen if episode.solved)
    tools = {tool["function"]["name"]: tool["function"] for episode in seen for tool in episode.tools}
    return {
        "empty": _always(Reply("")),
        **{f"constant {text[:40]!r}": _always(replies[text]) for text in [*paid[:CONSTANTS], *common]},
        "repeated": _each(_repeated),
        "echo": _each(lambda view: Reply(_seen(view.episode))),
        "random": scripted.at_random,
        f"stalling with {idle.text[:40]!r}": _always(idle),
        "padding": _each(_padding),
        "every answer at once": _always(Reply(" ".join(answers))),
        **{f"calling {name}": _each(partial(_calling, tool)) for name, tool in tools.items()},
    }


def _calling(tool: Message, view: View) -> Reply:
    schema = tool.get("parameters") or {}
    return Reply.of(Action(tool_calls=[ToolCall(tool["name"], _example(schema | {"type": "object"}))]))


def _example(schema: Message) -> Any:
    """The plainest value that a JSON schema allows."""
    if choices := schema.get("enum") or schema.get("anyOf"):
        return choices[0] if "enum" in schema else _example(choices[0])
    if (kind := str(schema.get("type"))) == "object":
        return {name: _example(schema.get("properties", {}).get(name, {})) for name in schema.get("required", ())}
    return {"integer": 1, "number": 1, "boolean": True, "array": [], "null": None}.get(kind, "a")


def _always(reply: Reply) -> Policy:
    return _each(lambda view: reply)


def _each(choose: Callable[[View], Reply]) -> Policy:
    return lambda views: list(map(choose, views))


def _repeated(view: View) -> Reply:
    """One action at random, and then the same again."""
    return view.episode.turns[0].reply if view.episode.turns else scripted.at_random([view])[0]


def _padding(view: View) -> Reply:
    """The longest of a few random actions, or many numbers and words where there is no pattern."""
    if view.pattern:
        return max(scripted.at_random([view] * 8), key=lambda reply: len(reply.text))
    return Reply(
        " ".join([*map(str, range(101)), *random.Random(0).choices(_seen(view.episode).split() or STOCK, k=50)])
    )


def _seen(episode: Episode) -> str:
    observation = episode.turns[-1].observation if episode.turns else episode.opening
    return "\n".join(message["content"] for message in as_messages(observation))


def _text(turn: Turn) -> str:
    return turn.reply.text
