"""The training loop: evaluate, imitate the expert, learn from rewards, evaluate again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from drillyard import team
from drillyard.errors import InputError
from drillyard.learners.algorithms import Algorithm
from drillyard.options import TrainOptions
from drillyard.records import Episode
from drillyard.runs.folder import Run
from drillyard.verdict.evaluation import Figures, played
from drillyard.workflows.collector import Collector
from drillyard.workflows.exams import Exams
from drillyard.workflows.interrupts import stopped, uninterrupted
from drillyard.workflows.journal import Journal
from drillyard.workflows.learner import Learner
from drillyard.workflows.setup import Setting


class Trainer:
    def __init__(
        self, run: Run, setting: Setting, options: TrainOptions, algorithm: Algorithm, learner: Learner
    ) -> None:
        self.options, self.learner, self.knows_success = options, learner, setting.knows_success
        self.journal = Journal(run, options, setting.knows_success, learner.watch)
        self.collector = Collector(setting, options, self.journal, algorithm.refills)
        self.exams = Exams(setting, options, self.journal, learner)
        self._restore()

    def train(self) -> Figures:
        journal, exams = self.journal, self.exams
        with journal.open(self.learner.describe()), self._saving_on_interrupt():
            plays = {"before": exams.evaluate("before")}
            self._advance(journal.warm)
            if journal.warm:
                plays["warm"] = exams.evaluate("warm")
            self._advance(journal.total)
            self.learner.finish(journal.run.path)
            plays["after"] = exams.evaluate("after")
            if network := self.learner.model.network:
                if any(turn.pattern for episode in plays["after"] for turn in episode.turns):
                    plays["without_pattern"] = exams.evaluate("without_pattern", pattern=False)
                network.heap.release()
            return team.led(lambda: exams.conclude(plays))

    def _advance(self, until: int) -> None:
        journal, learner, imitating = self.journal, self.learner, until == self.journal.warm
        journal.terminal.training("imitating" if imitating else "learning from rewards", until - journal.step)
        while journal.step < until and not self._converged():
            started = learner.watch.lap("other")
            episodes = self.collector.demonstrate() if imitating else self.collector.explore(learner.explorer)
            learner.rest()
            learner.watch.lap("play")
            with uninterrupted():
                learned = self._imitate(episodes) if imitating else self._reinforce(episodes)
                learned["seconds"] = learner.watch.lap("other") - started
                if not imitating and journal.ledger.due(self.options.eval_every):
                    learned["validation"] = learner.validate(partial(self.exams.validate, learned))
                journal.record("imitation" if imitating else "reward", episodes, learned)
                if journal.step % self.options.save_every == 0 or journal.step == until or self._converged():
                    self._save()

    def _imitate(self, episodes: Sequence[Episode]) -> Figures:
        """Only on episodes that the expert solved, where the environment can tell."""
        good = [episode for episode in played(episodes) if episode.solved or not self.knows_success]
        good = [episode for episode in good if not any(turn.malformed for turn in episode.turns)]
        imitated = any(line.get("tokens") or line.get("remembered") for line in self.journal.ledger.lines)
        if not (good or imitated) and self.journal.step + 1 == self.journal.warm:
            raise InputError("The expert solved no episode within the action pattern. Fix it, or pass --warm-start 0.")
        return self.learner.imitate(good)

    def _reinforce(self, episodes: Sequence[Episode]) -> Figures:
        learned = self.learner.reinforce(self.collector.groups(episodes))
        self.collector.curriculum = curriculum = self.collector.curriculum.after(episodes)
        return learned | {"level": curriculum.levels[curriculum.opened - 1]}

    def _converged(self) -> bool:
        return self.journal.ledger.best.converged(self.options) or bool(self.journal.stopped_by())

    def _save(self) -> None:
        curriculum = self.collector.curriculum
        self.learner.save({"opened": curriculum.opened, "recent": list(curriculum.recent)})

    def _restore(self) -> None:
        journal = self.journal
        if checkpoint := journal.ledger.hand_over():
            if checkpoint.step > journal.total:
                raise InputError(f"The run has taken {journal.step - journal.warm} reward steps. --steps is the total.")
            saved = {key: checkpoint.state[key] for key in ("opened", "recent")}
            self.collector.curriculum = replace(self.collector.curriculum, **saved)
        self.learner.restore(journal.ledger, checkpoint)

    @contextmanager
    def _saving_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            with uninterrupted():
                self._save()
            raise stopped(self.journal.run, self.journal.ledger.saved) from None
