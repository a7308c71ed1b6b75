"""A client of the plain arena protocol, whose servers hold one episode at a time."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from drillyard.envs.code.problem import LEVELS
from drillyard.envs.remote.base import RemoteEnv, as_text
from drillyard.errors import InputError, Unavailable
from drillyard.records import Step, Task
from drillyard.web import Refused, Site

FIELDS = ("description", "buggy_code", "error_log", "test_results")
MOST = 200  # tasks of a level that are looked for
SPLITS = ("test", "train", "train", "train", "test", "train", "validation", "train")  # by a task's number, from 1


class PlainArena(RemoteEnv):
    system = "Fix the Python code. Reply with the whole code."
    max_turns = 5
    defaults: ClassVar[Mapping[str, Any]] = {"parallel": 1, "max_new_tokens": 512}
    counts: ClassVar[Mapping[str, int]]  # of the tasks of each level that has any
    playing: ClassVar[list[PlainArena]]  # whose episode the server holds

    def reset(self, task: Task) -> str:
        level, count = list(self.counts.items())[task.level - 1]
        numbers = [index + 1 for index in range(count) if SPLITS[index % len(SPLITS)] == task.split]
        if not (task.id or numbers):
            raise InputError(
                f"The server has only {count} {level} tasks, which leaves none for the {task.split} split."
            )
        id = task.id or f"{level}-{numbers[task.seed % len(numbers)]}"
        self.task_id = id.rpartition("-")[2]  # tasks of one number may share a program
        self.playing[:] = [self]
        if not (fields := _fields(answer := self.site.ask("/reset", {"task_id": id}))).get("buggy_code"):
            raise self.nonsense(answer)
        return as_text(fields)

    def step(self, action: str) -> Step:
        if self.playing != [self]:
            raise InputError("An arena server holds one episode at a time. Pass --parallel 1.")
        if not isinstance(result := self.site.ask("/step", {"proposed_fix": str(action)}), dict):
            raise self.nonsense(result)
        fields = _fields(result)
        return self.to_step(result, as_text({name: fields[name] for name in FIELDS[2:] if name in fields}))


def describe(site: Site) -> tuple[type[RemoteEnv], dict[str, Any]]:
    """The class for this server, and its attributes."""
    if not (counts := {level: count for level in LEVELS if (count := _count(site, level))}):
        raise Unavailable(f"{site.url} has no /schema, and no task easy-1, medium-1 or hard-1")
    return PlainArena, {"counts": counts, "levels": len(counts), "playing": []}


def _count(site: Site, level: str) -> int:
    """The protocol lists no tasks. Past the last one, a server refuses, or gives an earlier one again."""
    seen = set()
    for number in range(1, MOST + 1):
        try:
            fields = _fields(site.ask("/reset", {"task_id": f"{level}-{number}"}))
        except Refused as refusal:
            if refusal.status not in (400, 404, 422, 500):  # the last is a server that trips over the id
                raise
            break
        if not fields.get("buggy_code") or (code := json.dumps(fields["buggy_code"])) in seen:
            break
        seen.add(code)
    return len(seen)


def _fields(answer: Any) -> dict[str, Any]:
    """They stand at the top, or under `observation`."""
    places = [answer, answer.get("observation")] if isinstance(answer, dict) else []
    return {name: place[name] for place in places if isinstance(place, dict) for name in FIELDS if place.get(name)}
