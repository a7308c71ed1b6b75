"""The episodes of a training step: from the curriculum to tasks, and from tasks to play."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from drillyard.learners.credit import group_mean
from drillyard.options import TrainOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Episode
from drillyard.rollout.loop import SLOPPY
from drillyard.rollout.tasks import Curriculum, draw_tasks
from drillyard.verdict.evaluation import outage, played
from drillyard.workflows.journal import Journal
from drillyard.workflows.setup import Setting

log = logging.getLogger(__name__)
REFILLS = 2  # rounds of new tasks in place of groups whose rewards are equal
PATIENCE = 3  # tries at a step whose episodes are mostly set aside


class Collector:
    """Every random draw follows from the seed and the step's number."""

    def __init__(self, setting: Setting, options: TrainOptions, journal: Journal, refills: bool) -> None:
        self._setting, self._options, self._journal, self._refills = setting, options, journal, REFILLS * refills
        by_reward = options.promote_on == "reward"
        opened = 1 if setting.knows_success or by_reward else len(setting.levels)
        self.curriculum = Curriculum(setting.levels, options.promote_at, options.promote_window, by_reward, opened)
        batch = min(options.parallel, options.tasks_per_step * options.group_size)
        self._batches = replace(setting.arena, parallel=batch)

    def demonstrate(self) -> list[Episode]:
        """The expert's episodes, from all levels."""
        return self._patiently(self._demonstrate)

    def explore(self, policy: Callable[[], Policy]) -> list[Episode]:
        """The learner's own, group after group."""
        return self._patiently(partial(self._explore, policy))

    def groups(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        size = self._options.group_size
        return [played(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def _patiently(self, play: Callable[[str], list[Episode]]) -> list[Episode]:
        journal = self._journal
        self._setting.tell_grader(journal.step, journal.total, journal.drawn())
        for attempt in range(PATIENCE):
            if not (error := outage(episodes := play(f"{self._options.seed}/{journal.step}/{attempt}"))):
                return episodes
            log.warning("%s", error)
        assert error
        raise error

    def _demonstrate(self, seed: str) -> list[Episode]:
        setting, first = self._setting, self._journal.step % len(self._setting.levels)
        tasks = draw_tasks(
            self._options.warm_episodes, "train", [*setting.levels[first:], *setting.levels[:first]], seed
        )
        tasks = setting.with_rows(tasks, self._options.seed, self._journal.drawn())
        return setting.arena.play(tasks, scripted.expert, seed)

    def _explore(self, policy: Callable[[], Policy], seed: str) -> list[Episode]:
        options, episodes = self._options, list[Episode]()
        for refill in range(1 + self._refills):
            lively = sum(any(group_mean(group)) for group in self.groups(episodes))
            own, drawn = f"{seed}/refill {refill}" if refill else seed, len(episodes) // options.group_size
            tasks = self.curriculum.tasks(options.tasks_per_step * options.accumulation - lively, own)
            tasks = self._setting.with_rows(tasks, options.seed, self._journal.drawn() + drawn)
            tasks = [task for task in tasks for _ in range(options.group_size)]
            episodes += self._batches.play(tasks, policy(), own, remind=self._sloppy())
        return episodes

    def _sloppy(self) -> bool:
        """Whether the last reward step had so many malformed actions that the reminder should come first."""
        journal = self._journal
        return journal.step > journal.warm and journal.ledger.lines[-1].get("malformed_rate", 0) > SLOPPY
