"""The episodes that a page carries. A store can be any size, and a page must open at once."""

import json
from collections.abc import Sequence
from typing import Any

from drillyard.records import Entry, Episode, Observation, as_messages
from drillyard.views.transcript import printable

BUDGET = 6_000_000  # bytes for a page's episodes
LONGEST, TURNS = 2000, 40  # characters of a message, and turns of an episode


class Browser:
    """Each item is an episode, or two plays of one task."""

    def __init__(self, total: int, among: int) -> None:
        self.total, self.items, self._room = total, list[list[dict[str, Any]]](), BUDGET // among

    def add(self, plays: Sequence[tuple[Entry, Episode]]) -> bool:
        """False once the page is full."""
        item = [_shown(*play) for play in plays]
        self._room -= len(as_json(item))
        if self._room >= 0:
            self.items.append(item)
        return self._room >= 0


def as_json(value: Any) -> str:
    """Safe within a script element, since it has no `<`."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _shown(entry: Entry, episode: Episode) -> dict[str, Any]:
    messages = [["system", _clipped(episode.system)]] * bool(episode.system) + _seen(episode.opening)
    for number, turn in enumerate(episode.turns):
        if TURNS // 2 <= number < len(episode.turns) - TURNS // 2:
            messages += [["note", f"{len(episode.turns) - TURNS} turns are left out"]] * (number == TURNS // 2)
            continue
        notes = [f"{name} {value:+.3g}" for name, value in turn.rewards.items() if value]
        notes += ["malformed"] * turn.malformed + ["cut"] * turn.reply.truncated
        messages += [["agent", _clipped(turn.reply.text), _clipped(", ".join(notes))], *_seen(turn.observation)]
    messages += [["note", _clipped(episode.fault)]] if episode.fault else []
    return entry._asdict() | {"kind": entry.kind and _clipped(entry.kind), "messages": messages}


def _seen(observation: Observation) -> list[list[str]]:
    roles = {"system": "system", "tool": "tool"}
    return [
        [roles.get(each["role"], "seen"), _clipped(each["content"])]
        for each in as_messages(observation)
        if each["content"]
    ]


def _clipped(text: str) -> str:
    half = LONGEST // 2
    return printable(
        text
        if len(text) <= LONGEST
        else f"{text[:half]}\n[{len(text) - LONGEST:,} characters are left out]\n{text[-half:]}"
    )
