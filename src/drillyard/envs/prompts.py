"""The environment of a file of prompts. Its rewards come from the user's functions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from drillyard.envs.base import Env
from drillyard.records import Observation, Step, Task


class Prompts(Env):
    """The first reply that calls no tool ends the episode."""

    knows_success = False
    deterministic = True
    asks = ()
    defaults: ClassVar = {"max_new_tokens": 256}

    def __init__(self, system: str = "", pattern: str | None = None, max_turns: int | None = None) -> None:
        self._system, self.action_pattern = system, pattern
        self.max_turns = (Env.max_turns if self.tools else 1) if max_turns is None else max_turns

    def reset(self, task: Task) -> Observation:
        assert task.row is not None
        prompt: Observation = task.row["prompt"]
        if isinstance(prompt, str) or prompt[0]["role"] != "system":
            self.system = task.row.get("system") or self._system
        return prompt

    def step(self, action: str) -> Step:
        return Step([], {}, done=True)


def with_tools(tools: Sequence[Callable[..., Any]]) -> type[Env]:
    return type("Prompts", (Prompts,), {"tools": list(tools), "deterministic": False}) if tools else Prompts
