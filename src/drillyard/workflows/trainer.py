"""The training loop: evaluate, imitate the expert, learn from rewards, evaluate again."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from drillyard import team
from drillyard.errors import InputError
from drillyard.learners.algorithms import Algorithm
from drillyard.learners.credit import group_mean
from drillyard.machine import Stopwatch
from drillyard.options import TrainOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Episode, Group, Split
from drillyard.rollout.loop import SLOPPY, Watcher
from drillyard.rollout.tasks import Curriculum, draw_tasks
from drillyard.runs.checkpoints import Checkpoint
from drillyard.runs.folder import Run
from drillyard.runs.manner import Manner
from drillyard.runs.store import Store
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import Figures, gain, outage, played, progress, summarize
from drillyard.verdict.signs import signs_of
from drillyard.views.curves import write_curves
from drillyard.views.terminal import Terminal
from drillyard.views.transcript import write_transcripts
from drillyard.workflows.ending import conclude
from drillyard.workflows.interrupts import stopped, uninterrupted
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.models import Model
from drillyard.workflows.players import with_players
from drillyard.workflows.setup import Setting

log = logging.getLogger(__name__)
REFILLS = 2  # rounds of new tasks in place of groups whose rewards are equal
PATIENCE = 3  # tries at a step whose episodes are mostly set aside


class Learner(Protocol):
    """What the episodes change: weights, or a memory."""

    model: Model
    watch: Stopwatch
    start: dict[str, Any]  # the weights before any training, where the model plays against itself

    def settings(self) -> dict[str, Any]:
        """The options to save."""

    def describe(self) -> str: ...

    def restore(self, ledger: Ledger, checkpoint: Checkpoint | None) -> None: ...

    def explorer(self) -> Policy: ...

    def greedy(self, pattern: bool) -> Policy: ...

    def rest(self) -> None:
        """Free what playing has cached."""

    def imitate(self, episodes: Sequence[Episode]) -> Figures: ...

    def reinforce(self, groups: Sequence[Group]) -> Figures: ...

    def validate(self, measure: Callable[[], tuple[float, Figures]]) -> Figures:
        """`measure` plays validation tasks, and gives a merit with its figures."""

    def save(self, state: Figures) -> None:
        """Write a checkpoint that also holds the loop's own `state`."""

    def finish(self, folder: Path) -> None:
        """Become the run's result, and write that."""


class Trainer:
    """Steps are numbered from 1 through both phases. Every random draw follows from the seed and the step's number."""

    def __init__(
        self, run: Run, setting: Setting, options: TrainOptions, algorithm: Algorithm, learner: Learner
    ) -> None:
        self.run, self.setting, self.options, self.algorithm, self.learner = run, setting, options, algorithm, learner
        self.warm = options.warm_start or 0
        self.total = self.warm + options.steps
        self.watch, self.terminal = learner.watch, Terminal()
        by_reward = options.promote_on == "reward"
        opened = 1 if setting.knows_success or by_reward else len(setting.levels)
        self.curriculum = Curriculum(setting.levels, options.promote_at, options.promote_window, by_reward, opened)
        batch = min(options.parallel, options.tasks_per_step * options.group_size)
        self.batches = replace(setting.arena, parallel=batch)
        self.tests = setting.arena
        if learner.start:  # against a rival that improves in step with it, no gain would show
            own = options.model_copy(
                update={"player": {key: "self" for key, who in options.player.items() if who == "self"}}
            )
            rivals = with_players(setting, own, learner.model, learner.start).arena.players
            self.tests = replace(setting.arena, players={**setting.arena.players, **rivals})
        self.ledger = Ledger(run, options, self.watch)
        self._restore()
        team.led(lambda: self.store.drop_after(self.step))
        self.alerts: list[Figures] = []

    @cached_property
    def store(self) -> Store:
        """Only the first process has it."""
        return self.run.store(self.options.store)

    @property
    def step(self) -> int:
        return self.ledger.step

    def train(self) -> Figures:
        with self.terminal, self.ledger.open(), self._saving_on_interrupt():
            self.terminal.begin(self.run.path, self.options.model, self.learner.describe(), self.step)
            self._monitor()
            plays = {"before": self._evaluate("before")}
            self._advance(self.warm)
            if self.warm:
                plays["warm"] = self._evaluate("warm")
            self._advance(self.total)
            self.learner.finish(self.run.path)
            plays["after"] = self._evaluate("after")
            if self.learner.model.network and any(turn.pattern for episode in plays["after"] for turn in episode.turns):
                plays["without_pattern"] = self._evaluate("without_pattern", pattern=False)
            return team.led(lambda: self._conclude(plays))

    def _conclude(self, plays: dict[str, list[Episode]]) -> Figures:
        trained = [entry for entry in self.store.entries() if entry.phase == "reward"]
        report = self._report(plays) | {"training": progress(trained, self.setting.knows_success)}
        write_curves(self.run.path, report, self.ledger.lines, [entry.reward for entry in trained])
        wanted = [entry for entry in trained if entry.number in self.options.transcripts]
        episodes = {entry.number: episode for entry, episode in zip(wanted, self.store.read(wanted), strict=True)}
        write_transcripts(self.run.path, {number: episodes.get(number) for number in self.options.transcripts})
        return conclude(self.run, report, Manner.of(self.run, self.store), self.store)

    def _advance(self, until: int) -> None:
        self.terminal.training("imitating" if until == self.warm else "learning from rewards", until - self.step)
        while self.step < until and not self._converged():
            started, imitating = self.watch.lap("other"), self.step < self.warm
            episodes = self._collect(imitating)
            self.learner.rest()  # the backward pass needs the room
            self.watch.lap("play")
            with uninterrupted():
                learned = self._imitate(episodes) if imitating else self._reinforce(episodes)
                learned["seconds"] = self.watch.lap("other") - started
                if not imitating and self.ledger.due(self.options.eval_every):
                    learned["validation"] = self.learner.validate(partial(self._validate, learned))
                self._record("imitation" if imitating else "reward", episodes, learned)
                if self.step % self.options.save_every == 0 or self.step == until or self._converged():
                    self._save()

    def _converged(self) -> bool:
        return self.ledger.best.converged(self.options) or bool(self._stopped_by())

    def _stopped_by(self) -> list[str]:
        """Imitation is never cut short, so that its evaluation stands at a known step."""
        kinds = [alert["kind"] for alert in self.alerts if self.step > self.warm]
        return [kind for kind in kinds if {kind, "any"} & set(self.options.stop_on)]

    def _collect(self, imitating: bool) -> list[Episode]:
        options, arena = self.options, self.setting.arena
        self._tell_grader(self.step, self._epochs())
        for attempt in range(PATIENCE):
            seed = f"{options.seed}/{self.step}/{attempt}"
            if imitating:
                turn = self.step % len(self.setting.levels)
                levels = [*self.setting.levels[turn:], *self.setting.levels[:turn]]
                tasks = draw_tasks(options.warm_episodes, "train", levels, seed)
                episodes = arena.play(self.setting.with_rows(tasks, options.seed, self._drawn()), scripted.expert, seed)
            else:
                episodes = self._explore(seed)
            if not (error := outage(episodes)):
                return episodes
            log.warning("%s", error)
        assert error
        raise error

    def _explore(self, seed: str) -> list[Episode]:
        options, episodes = self.options, list[Episode]()
        for refill in range(1 + REFILLS * self.algorithm.refills):
            lively = sum(any(group_mean(group)) for group in self._groups(episodes))
            own = f"{seed}/refill {refill}" if refill else seed
            tasks = self.curriculum.tasks(options.tasks_per_step * options.accumulation - lively, own)
            tasks = self.setting.with_rows(tasks, options.seed, self._drawn() + len(episodes) // options.group_size)
            tasks = [task for task in tasks for _ in range(options.group_size)]
            episodes += self.batches.play(tasks, self.learner.explorer(), own, remind=self._sloppy())
        return episodes

    def _tell_grader(self, step: int, epoch: float) -> None:
        if grader := self.setting.arena.grader:
            vars(grader.state).update(global_step=step, max_steps=self.total, epoch=epoch)

    def _drawn(self) -> int:
        """How many tasks the steps so far have played."""
        sizes = {"imitation": 1, "reward": self.options.group_size}
        return sum((line["episodes"] + line["unavailable"]) // sizes[line["phase"]] for line in self.ledger.lines)

    def _epochs(self) -> float:
        return self._drawn() / len(self.setting.rows.splits["train"]) if self.setting.rows else 0.0

    def _sloppy(self) -> bool:
        """Whether the last reward step had so many malformed actions that the reminder should come first."""
        return self.step > self.warm and self.ledger.lines[-1].get("malformed_rate", 0) > SLOPPY

    def _groups(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        size = self.options.group_size
        return [played(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def _imitate(self, episodes: Sequence[Episode]) -> Figures:
        """Only on episodes that the expert solved, where the environment can tell."""
        good = [episode for episode in played(episodes) if episode.solved or not self.setting.knows_success]
        good = [episode for episode in good if not any(turn.malformed for turn in episode.turns)]
        if not good and self.step + 1 == self.warm and not any(_imitated(line) for line in self.ledger.lines):
            raise InputError("The expert solved no episode within the action pattern. Fix it, or pass --warm-start 0.")
        return self.learner.imitate(good)

    def _reinforce(self, episodes: Sequence[Episode]) -> Figures:
        learned = self.learner.reinforce(self._groups(episodes))
        self.curriculum = self.curriculum.after(episodes)
        return learned | {"level": self.curriculum.levels[self.curriculum.opened - 1]}

    def _record(self, phase: str, episodes: Sequence[Episode], learned: Figures) -> None:
        kept, logged = played(episodes), self.ledger.due(self.options.log_every)
        figures = summarize(kept, self.setting.knows_success)
        line: Figures = {"phase": phase, "unavailable": len(episodes) - len(kept)}
        line |= {key: figures[key] for key in figures if key not in ("tasks", "interval", "kinds", "outcomes")}
        line |= {"levels": {level: part["success"] for level, part in figures["levels"].items()}} | learned
        earlier = sum(past["episodes"] + past["unavailable"] for past in self.ledger.lines if past["phase"] == phase)
        line["signs"] = signs_of(episodes, earlier + 1) | learned.get("signs", {})
        self._keep(phase, self.step + 1, episodes)
        self.ledger.add(line)
        self._monitor()
        self.terminal.step(self.ledger.lines, self.total, kept[-1], self.alerts, logged)

    def _keep(self, phase: str, step: int, episodes: Sequence[Episode]) -> None:
        if team.leads():
            self.store.add(phase, step, episodes)

    def _monitor(self) -> None:
        self.alerts = alerts(self.ledger.lines) + self.ledger.monitor.alerts

    def _validate(self, learned: Figures) -> tuple[float, Figures]:
        """The tasks are never the verdict's, even on the same split."""
        episodes = self._play("validation", f"{self.options.seed}/choice", lambda episode: None)
        self._keep("validation", self.step + 1, episodes)
        whole = summarize(episodes, self.setting.knows_success)
        figures = {key: whole[key] for key in ("success", "reward")}
        learned["signs"] = {"validation": {"levels": whole["levels"]}}
        self.watch.lap("validation")
        return figures["success" if self.setting.knows_success else "reward"], figures

    def _evaluate(self, phase: str, pattern: bool = True) -> list[Episode]:
        """On the same held-out tasks every time. A resumed run finds earlier evaluations in the store."""
        options, step = self.options, {"before": 0, "warm": self.warm}.get(phase, self.step)
        if not options.eval_episodes:
            return []
        if not (episodes := team.led(lambda: self.store.get(phase, step))):
            if step != self.step:
                raise InputError(f"The '{phase}' evaluation is missing from the episode store. Restore the store.")
            watch = self.terminal.evaluating(phase, options.eval_episodes)
            episodes = self._play(options.split, str(options.seed), watch, pattern)
            self._keep(phase, step, episodes)
            self.watch.lap("evaluation")
        self.terminal.evaluation(phase, summarize(episodes, self.setting.knows_success))
        return episodes

    def _play(self, split: Split, seed: str, watch: Watcher, pattern: bool = True) -> list[Episode]:
        """Greedy play. A reward that changes with the step is taken at the last one, so that evaluations compare."""
        self._tell_grader(self.total, 0.0)
        tasks = self.setting.tasks(self.options.eval_episodes, split, seed)
        self.learner.rest()  # what is cached changes the batches, and so the rounding
        episodes = self.tests.play(tasks, self.learner.greedy(pattern), seed, watch)
        self.learner.rest()
        if error := outage(episodes):
            raise error
        return episodes

    def _report(self, plays: dict[str, list[Episode]]) -> Figures:
        knows = self.setting.knows_success
        evaluations = {phase: summarize(episodes, knows) for phase, episodes in plays.items() if episodes}
        seconds = [line["seconds"] for line in self.ledger.lines if line["phase"] == "reward"]
        report: Figures = {
            "run": str(self.run.path),
            "env": self.setting.arena.recipe.name,
            "model": self.options.model,
        }
        report |= {"notices": [notice]} if (notice := self.setting.arena.rules.notice) else {}
        if rows := self.setting.rows:
            report |= {"rows": {split: len(own) for split, own in rows.splits.items()}, "epochs": self._epochs()}
        return (
            report
            | {"split": self.options.split, "warm_start": self.warm, "steps": self.step - self.warm}
            | {"before": None, "after": None, "gain": None}
            | evaluations
            | ({"gain": gain(plays["before"], plays["after"], knows)} if evaluations else {})
            | ({"gain_after_warm": gain(plays["warm"], plays["after"], knows)} if "warm" in evaluations else {})
            | {"seconds_per_step": statistics.median(seconds) if seconds else None, "stopped_by": self._stopped_by()}
            | {"alerts": alerts(self.ledger.lines, evaluations.get("after")) + self.ledger.monitor.alerts}
            | self.ledger.summary()
        )

    def _save(self) -> None:
        self.learner.save({"opened": self.curriculum.opened, "recent": list(self.curriculum.recent)})

    def _restore(self) -> None:
        if checkpoint := self.ledger.hand_over():
            if checkpoint.step > self.total:
                raise InputError(f"The run has taken {self.step - self.warm} reward steps. --steps is the total.")
            self.curriculum = replace(self.curriculum, **{key: checkpoint.state[key] for key in ("opened", "recent")})
        self.learner.restore(self.ledger, checkpoint)

    @contextmanager
    def _saving_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            with uninterrupted():
                self._save()
            raise stopped(self.run, self.ledger.saved) from None


def _imitated(line: Figures) -> bool:
    return bool(line.get("tokens") or line.get("remembered"))
