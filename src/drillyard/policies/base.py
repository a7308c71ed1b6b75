"""What a policy is shown, and what it must do."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
