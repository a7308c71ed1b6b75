"""What the user's code gives back, checked and made plain."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from drillyard.errors import InputError
from drillyard.records import Episode


def is_number(value: object) -> bool:
    try:
        return math.isfinite(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return False


def as_columns(reward: Any, default: str, source: str) -> dict[str, float]:
    """A number goes under the name `default`."""
    columns = reward if isinstance(reward, Mapping) else {default: reward}
    for name, value in columns.items():
        if not is_number(value):
            raise InputError(f"{source} gave {repr(value)[:80]} for '{name}'. A reward is a finite number.")
    return {str(name): float(value) for name, value in columns.items()}


def one_each(values: Any, count: int, source: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        given = f"a list of {len(values)}" if isinstance(values, list | tuple) else repr(values)[:80]
        raise InputError(f"{source} gave {given} for {count} episodes. Return a list with one value for each.")
    return list(values)


def added(rewards: Mapping[str, float], more: Mapping[str, float]) -> dict[str, float]:
    return {name: rewards.get(name, 0.0) + more.get(name, 0.0) for name in (*rewards, *more)}


def rewarded(episode: Episode, columns: Mapping[str, float], info: Mapping[str, Any] | None = None) -> Episode:
    """With these added to its last turn."""
    *earlier, last = episode.turns
    last = replace(last, rewards=added(last.rewards, columns), info={**last.info, **plain(dict(info or {}))})
    return replace(episode, turns=(*earlier, last))


def label(value: object) -> str:
    """Text that any database holds: no NUL, and no lone surrogate."""
    return str(value).replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def plain(data: dict[str, Any]) -> dict[str, Any]:
    """A copy in strict JSON, since the environment may go on changing its own. What JSON cannot hold becomes text."""
    try:
        return dict(json.loads(json.dumps(data, default=repr), parse_constant=str)) if data else {}
    except TypeError, ValueError:  # keys that are not text, or a cycle
        return {str(key): value if isinstance(value, str) else repr(value) for key, value in data.items()}
