"""Environments that have Gymnasium's interface, with text for observations and actions."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from drillyard.envs.base import Env
from drillyard.errors import InputError, unknown
from drillyard.records import Observation, Step, Task

_SEEDING = threading.Lock()  # many seed Python's global generator in `reset`, and then draw from it


def from_gym(
    make: Callable[..., Any], solved: str | Callable[[float, Any], bool] | None = None, **members: Any
) -> type[Env]:
    """An environment class around what `make` returns. `members` are its attributes, such as `system` or `max_turns`.

    `solved` is a key of a step's info, or a function of the step's reward and info. Without it, success is not known.
    """
    if not callable(make):
        raise InputError("Each episode needs its own instance. Give from_gym a class, or a lambda that makes one.")

    for name in members.keys() - set(known := [name for name in vars(Env) if not name.startswith("_")]):
        raise unknown("member", name, known)

    class Gym(Env):
        knows_success = solved is not None
        max_turns = 100

        def __init__(self, **options: Any) -> None:
            with _SEEDING:
                self._inner = make(**options)

        def reset(self, task: Task) -> Observation:
            with _SEEDING:
                result = self._inner.reset(seed=task.seed)
            observation: Observation = _unpacked(result, "reset", "observation, info")[0]
            return observation

        def step(self, action: str) -> Step:
            result = _unpacked(self._inner.step(action), "step", "observation, reward, terminated, truncated, info")
            observation, reward, terminated, truncated, info = result
            if truncated and not terminated:
                self.max_turns = 1  # so it has run out of turns, and has not lost
            if isinstance(solved, str) and (terminated or truncated) and solved not in (info or {}):
                raise InputError(
                    f"An episode ended with no '{solved}' in its info. If only wins have it, "
                    f"pass solved=lambda reward, info: info.get('{solved}')."
                )
            won = (info or {}).get(solved) if isinstance(solved, str) else solved and solved(reward, info)
            info = info if isinstance(info, Mapping) else {}
            return Step([] if observation is None else observation, reward, bool(terminated), bool(won), info)

        def close(self) -> None:
            getattr(self._inner, "close", lambda: None)()

    return type("Gym", (Gym,), members | {"__qualname__": "<Gym>"})


def _unpacked(result: Any, method: str, names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names.split(",")):
        raise InputError(f"A Gymnasium environment's {method} must return ({names}).")
    return result
