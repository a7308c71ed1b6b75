"""Reward functions in TRL's form: called once for a batch, with prompts, completions and columns by keyword."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from drillyard.envs.loading import signature_of
from drillyard.errors import InputError, Unavailable, blame
from drillyard.records import Episode, Row, as_messages
from drillyard.rollout.awaiting import finished
from drillyard.rollout.values import as_columns, one_each, rewarded

Function = Callable[..., Any]
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class Grader:
    """The functions run on the caller's thread, as they do in TRL, since some use signals or are not thread-safe."""

    rewards: Mapping[str, Function]  # by column
    solved: Function | None
    state: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(global_step=0, max_steps=1, epoch=0.0))

    @classmethod
    def of(cls, rewards: Iterable[Function], solved: Function | None) -> Grader:
        named: dict[str, Function] = {}
        for function in rewards:
            name = _name(function)
            named[f"{name} {len(named) + 1}" if name in named else name] = function
        return cls(named, solved)

    def require_columns(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """A parameter without a default needs a column in every row."""
        for function in filter(None, [*self.rewards.values(), self.solved]):
            needed = [name for name, own in _named(function).items() if own.default is own.empty and name not in GIVEN]
            for row, name in ((row, name) for row in rows for name in needed if name not in row):
                place = row.place if isinstance(row, Row) else "there is no --data, so a task"
                raise InputError(
                    f"{_name(function)} takes '{name}', and {place} has no such column. "
                    f"Add it, if only as null, or pass --columns {name}=NAME."
                )

    def graded(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Where a function raises Unavailable, the whole batch is set aside."""
        kept = [episode for episode in episodes if episode.outcome != "unavailable"]
        try:
            done = iter(self._graded(kept) if kept else ())
        except Unavailable as fault:
            done = (replace(episode, outcome="unavailable", fault=str(fault)) for episode in kept)
        return [episode if episode.outcome == "unavailable" else next(done) for episode in episodes]

    def _graded(self, episodes: list[Episode]) -> list[Episode]:
        logged: list[dict[str, Any]] = [{} for _ in episodes]

        def log_extra(name: str, values: Sequence[Any]) -> None:
            for info, value in zip(logged, values, strict=True):
                info[name] = value

        def call(function: Function) -> list[Any]:
            given = _keywords(episodes) | {"trainer_state": self.state, "log_extra": log_extra}
            given["log_metric"] = lambda name, value: log_extra(name, [value] * len(episodes))
            named = _named(function)
            given |= {name: given[name.lower()] for name in named if name.lower() in given}
            if all(own.kind != own.VAR_KEYWORD for own in signature_of(function).parameters.values()):
                given = {name: given[name] for name in named if name in given}
            with blame(_name(function)):
                return one_each(finished(function(**given)), len(episodes), _name(function))

        columns: list[dict[str, float]] = [{} for _ in episodes]
        for name, function in self.rewards.items():
            for own, value in zip(columns, call(function), strict=True):
                if not (value is None or (isinstance(value, float) and math.isnan(value))):  # it does not apply
                    own |= as_columns(value, name, name)
        if self.solved:
            episodes = list(map(self._decided, episodes, call(self.solved), strict=True))
        return list(map(rewarded, episodes, columns, logged, strict=True))

    def _decided(self, episode: Episode, truth: Any) -> Episode:
        if truth not in (True, False, None):
            raise InputError(
                f"{_name(self.solved)} gave {repr(truth)[:80]} for --solved. Return true or false, or 1 or 0."
            )
        if truth is None:
            return episode
        return replace(
            episode,
            outcome="solved" if truth and _answers(episode) else "failed" if episode.solved else episode.outcome,
        )


def _keywords(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A column goes by its name in lower case, and as the file spells it."""
    rows = [episode.task.row or {} for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in (*row, *getattr(row, "spellings", ())))
    columns = {name: [deepcopy(row.get(name)) for row in rows] for name in names if name.lower() != "prompt"}
    prompts, completions = zip(*map(_exchange, episodes), strict=True)
    ids = [[draw.token for turn in episode.turns for draw in turn.reply.draws] or None for episode in episodes]
    return columns | {"prompts": list(prompts), "completions": list(completions), "completion_ids": ids}


def _exchange(episode: Episode) -> tuple[Any, Any]:
    """A prompt that is text has the last reply as its completion. One that is messages has all that followed."""
    said = episode.turns[-1].reply.text if _answers(episode) else ""
    if isinstance(episode.opening, str):
        return episode.opening, said
    messages = deepcopy(episode.messages())
    start, end = bool(episode.system) + len(episode.opening), len(as_messages(episode.turns[-1].observation))
    completion = messages[start : len(messages) - end]
    if not (episode.tools and said):  # format rewards read the reasoning's tags
        completion[-1] = {"role": "assistant", "content": said}
    return messages[:start], completion


def _answers(episode: Episode) -> bool:
    """A malformed reply is no answer, nor is a call that the turns ran out on."""
    last = episode.turns[-1]
    return not (last.malformed or (last.reply.action.tool_calls and episode.outcome == "out_of_turns"))


def _named(function: Function) -> dict[str, inspect.Parameter]:
    parameters = signature_of(function).parameters
    return {name: own for name, own in parameters.items() if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)}


def _name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
