"""Learning by memory: keep solved episodes, and show the policy those most like what it sees."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
lazy from bm25s import BM25

from drillyard.errors import TooLong
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Message, Observation, Reply, as_messages

EXAMPLE, OWN = "An earlier task, solved with reward {reward:.2f}:\n", "Your task:\n"


class Entry(TypedDict):
    task: str
    reward: float
    messages: list[Message]  # from the opening to the last action


@dataclass(frozen=True)
class Memory:
    """`room` is the most characters that the episodes shown at a turn may take."""

    entries: Sequence[Entry]
    shown: int
    room: int

    def after(self, episodes: Iterable[Episode], capacity: int) -> Memory:
        """A task keeps its best episode. Past the capacity, the oldest go."""
        entries = {(entry["task"], entry["messages"][0]["content"]): entry for entry in self.entries}
        for episode in episodes:
            assert episode.task.split == "train"
            turns = tuple(turn for turn in episode.turns if not turn.malformed)
            if turns:
                messages = replace(
                    episode, system="", turns=(*turns[:-1], replace(turns[-1], observation=[]))
                ).messages()
                new = Entry(task=episode.identity, reward=episode.reward, messages=messages)
                old = entries.pop(key := (episode.identity, messages[0]["content"]), new)
                entries[key] = max(old, new, key=lambda entry: entry["reward"])
        return replace(self, entries=list(entries.values())[-capacity:])

    def recall(self, episode: Episode) -> list[Entry]:
        """By BM25 of the latest observation against each that an entry answered, best first. Never its own task's."""
        owners, index = self._index
        seen = next((turn.observation for turn in reversed(episode.turns) if not turn.malformed), episode.opening)
        scores = np.zeros(len(self.entries))
        if owners:
            np.maximum.at(scores, owners, index.get_scores(_words(seen)))
        ranked = sorted(zip(scores, self.entries, strict=True), key=lambda pair: (-pair[0], -pair[1]["reward"]))
        chosen, room = list[Entry](), self.room
        for _, entry in ranked:
            if len(chosen) == self.shown:
                break
            size = sum(len(message["content"]) for message in entry["messages"])
            if size <= room and entry["task"] != episode.identity:
                chosen, room = [*chosen, entry], room - size
        return chosen

    def helping(self, policy: Policy) -> Policy:
        """The examples are earlier turns of the chat, which small models follow better than quoted text."""

        def helped(views: Sequence[View]) -> list[Reply]:
            recalled = [(view, self.recall(view.episode)) for view in views]
            for count in range(max(len(entries) for _, entries in recalled), 0, -1):
                with suppress(TooLong):  # then fewer are shown
                    return policy([_reminded(view, entries[:count]) for view, entries in recalled])
            return policy(views)

        return helped

    @cached_property
    def _index(self) -> tuple[list[int], Any]:
        """The entry that each document comes from, and the index of the documents."""
        documents = [
            (number, _words([message]))
            for number, entry in enumerate(self.entries)
            for message in entry["messages"]
            if message["role"] != "assistant"
        ]
        index = BM25()
        if documents:
            index.index([words for _, words in documents], show_progress=False)
        return [number for number, _ in documents], index


def _reminded(view: View, entries: Sequence[Entry]) -> View:
    opening = as_messages(view.episode.opening)
    examples = [each for entry in entries[::-1] for each in _titled(entry["messages"], EXAMPLE.format(**entry))]
    system = [message for message in opening if message["role"] == "system"]
    episode = replace(view.episode, opening=[*system, *examples, *_titled(opening, OWN)])
    return replace(view, episode=episode) if entries else view


def _titled(messages: Sequence[Message], title: str) -> list[Message]:
    rest = [message for message in messages if message["role"] != "system"]
    return [message | {"content": title * (not index) + message["content"]} for index, message in enumerate(rest)]


def _words(observation: Observation) -> list[str]:
    text = " ".join(message["content"] for message in as_messages(observation))
    return re.findall(r"[^\W_]+|\S", text.lower()) or ["<nothing>"]
