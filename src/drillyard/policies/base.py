"""What a policy is shown, and what it must do."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from drillyard.records import Episode, Reply, Rules


@dataclass(frozen=True)
class View:
    """An episode that waits for its next action."""

    episode: Episode
    pattern: str | None
    rng: random.Random  # the episode's own stream
    expert: Callable[[], str]
    rules: Rules | None = None  # of the environment, where there is one


Policy = Callable[[Sequence[View]], list[Reply]]  # one reply for each view


@runtime_checkable
class Rationed(Protocol):
    """A policy that is faster if the episodes that it has no room for wait until others have ended."""

    def first(self, tables: Sequence[Sequence[View]]) -> list[Reply]:
        """Replies to all the views of one or more of the first tables."""
