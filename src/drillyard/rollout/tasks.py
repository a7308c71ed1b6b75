"""Which tasks are played: fixed sets for evaluation, and a curriculum for training."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from drillyard.records import Episode, Split, Task

SPAN = 2**29  # seeds of a split


def draw_tasks(count: int, split: Split, levels: Sequence[int], seed: object, id: str | None = None) -> list[Task]:
    """Distinct tasks that go round the levels. No seed occurs in two splits.

    The seeds of a level are consecutive, so an environment that picks by `seed % n` gets an even mix in every batch.
    """
    rng, low = random.Random(f"{split}/{seed}"), get_args(Split).index(split) * SPAN
    seeds = {level: itertools.count(low + rng.randrange(SPAN - count)) for level in dict.fromkeys(levels)}
    return [Task(next(seeds[level]), split, level, id) for level in itertools.islice(itertools.cycle(levels), count)]


@dataclass(frozen=True)
class Curriculum:
    """The next level opens once the newest one's last `window` episodes reach its threshold in `at`.

    That is a share solved, or with `by_reward` a mean reward. The last threshold stands for any further levels.
    """

    levels: Sequence[int]
    at: Sequence[float]
    window: int
    by_reward: bool = False
    opened: int = 1
    recent: Sequence[float] = ()

    def tasks(self, count: int, seed: str) -> list[Task]:
        """About half of the tasks are of the newest level, and the rest of earlier ones."""
        *earlier, newest = self.levels[: self.opened]
        mix = [level for old in earlier for level in (newest, old)] or [newest]
        turn = random.Random(seed).randrange(len(mix))
        return draw_tasks(count, "train", mix[turn:] + mix[:turn], seed)

    def after(self, episodes: Iterable[Episode]) -> Curriculum:
        newest = self.levels[self.opened - 1]
        played = (episode for episode in episodes if episode.task.level == newest and episode.outcome != "unavailable")
        merits = (episode.reward if self.by_reward else episode.solved for episode in played)
        recent, at = [*self.recent, *merits][-self.window :], self.at[: self.opened][-1]
        if len(recent) == self.window and sum(recent) / self.window >= at and self.opened < len(self.levels):
            return replace(self, opened=self.opened + 1, recent=())
        return replace(self, recent=recent)
