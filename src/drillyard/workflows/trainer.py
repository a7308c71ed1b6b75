"""The training loop: evaluate, imitate the expert, learn from rewards, evaluate again."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from drillyard.errors import InputError
from drillyard.learners.algorithms import Algorithm
from drillyard.learners.credit import group_mean
from drillyard.learners.imitation import imitate
from drillyard.learners.reinforce import learn
from drillyard.model.loading import load_player, settings_of
from drillyard.model.network import Network
from drillyard.model.sampler import Sampler, Sampling
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import TrainOptions
from drillyard.policies import scripted
from drillyard.policies.local import LocalPolicy
from drillyard.records import Episode, Split
from drillyard.report.page import write_transcripts, write_views
from drillyard.report.terminal import Terminal
from drillyard.rollout.loop import Watcher
from drillyard.rollout.tasks import Curriculum, draw_tasks
from drillyard.runs.files import replacing
from drillyard.runs.folder import Run
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import Figures, gain, outage, played, progress, summarize
from drillyard.workflows.interrupts import stopped, uninterrupted
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.setup import Setting

log = logging.getLogger(__name__)
COOLING = 3  # the last imitation steps, over which the learning rate falls
REFILLS = 2  # rounds of new tasks in place of groups whose rewards are equal
PATIENCE = 3  # tries at a step whose episodes are mostly set aside


def start(options: TrainOptions, algorithm: Algorithm) -> tuple[Network, dict[str, Any]]:
    """The model, and the settings to save."""
    network = load_player(options.model, options)
    if not algorithm.rule:
        network.add_value_head(Path(options.model))
    return network, settings_of(options, network)


class Trainer:
    """Steps are numbered from 1 through both phases. Every random draw follows from the seed and the step's number."""

    def __init__(
        self, run: Run, setting: Setting, options: TrainOptions, algorithm: Algorithm, network: Network
    ) -> None:
        self.algorithm = algorithm
        self.run, self.setting, self.options, self.network = run, setting, options, network
        self.warm = options.warm_start or 0
        self.total = self.warm + options.steps
        self.sampler, self.store, self.terminal = Sampler(network), run.store(options.store), Terminal()
        opened = 1 if setting.knows_success else len(setting.levels)  # only success can open a level
        self.curriculum = Curriculum(setting.levels, options.promote_at, options.promote_window, opened)
        batch = min(options.parallel, options.tasks_per_step * options.group_size)
        self.batches = replace(setting.arena, parallel=batch)
        self.reference: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        self.ledger = Ledger(run, options, network.watch)
        self._restore()
        self.store.drop_after(self.step)

    @property
    def step(self) -> int:
        return self.ledger.step

    def train(self) -> Figures:
        with self.terminal, self.ledger.open(), self._saving_on_interrupt():
            self.terminal.begin(self.run.path, self.options.model, self.network.describe(), self.step)
            plays = {"before": self._evaluate("before")}
            self._advance(self.warm)
            if self.warm:
                plays["warm"] = self._evaluate("warm")
            self._advance(self.total)
            self.network.assign(self.ledger.best.weights or self.average or self.network.weights())
            with replacing(self.run.path / ("model" if self.options.full else "adapter")) as draft:
                self.network.save(draft)
            plays["after"] = self._evaluate("after")
            if any(turn.pattern for episode in plays["after"] for turn in episode.turns):
                plays["without_pattern"] = self._evaluate("without_pattern", pattern=False)
            results = self.store.results()
            report = self._report(plays) | {"training": progress(results)}
            write_views(self.run.path, report, self.ledger.lines, [reward for _, reward in results])
            write_transcripts(
                self.run.path, {number: self.store.numbered(number) for number in self.options.transcripts}
            )
            self.run.save_report(report)
        return report

    def _advance(self, until: int) -> None:
        self.terminal.training("imitating" if until == self.warm else "learning from rewards", until - self.step)
        while self.step < until and not self._converged():
            started, imitating = self.network.watch.lap("other"), self.step < self.warm
            if self.step in (0, self.warm):
                self.optimizer = self._new_optimizer(imitating)
            if self.step == self.warm and self.options.kl:
                self.reference = self.network.snapshot()
            episodes = self._collect(imitating)
            self.sampler.forget()  # the backward pass needs the room
            self.network.watch.lap("play")
            with uninterrupted():
                learned = self._imitate(episodes) if imitating else self._reinforce(episodes)
                learned["seconds"] = self.network.watch.lap("other") - started
                if not imitating and self.ledger.due(self.options.eval_every):
                    learned["validation"] = self._validate()
                self._record("imitation" if imitating else "reward", episodes, learned)
                if self.step % self.options.save_every == 0 or self.step == until or self._converged():
                    self._save()

    def _converged(self) -> bool:
        return self.ledger.best.converged(self.options)

    def _collect(self, imitating: bool) -> list[Episode]:
        options, arena = self.options, self.setting.arena
        for attempt in range(PATIENCE):
            seed = f"{options.seed}/{self.step}/{attempt}"
            if imitating:
                turn = self.step % len(self.setting.levels)
                levels = [*self.setting.levels[turn:], *self.setting.levels[:turn]]
                episodes = arena.play(draw_tasks(options.warm_episodes, "train", levels, seed), scripted.expert, seed)
            else:
                episodes = self._explore(seed)
            if not (error := outage(episodes)):
                return episodes
            log.warning("%s", error)
        assert error
        raise error

    def _explore(self, seed: str) -> list[Episode]:
        options, episodes = self.options, list[Episode]()
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, options.min_new_tokens)
        for refill in range(1 + REFILLS * self.algorithm.refills):
            lively = sum(any(group_mean(group)) for group in self._groups(episodes))
            own = f"{seed}/refill {refill}" if refill else seed
            tasks = self.curriculum.tasks(options.tasks_per_step * options.accumulation - lively, own)
            tasks = [task for task in tasks for _ in range(options.group_size)]
            episodes += self.batches.play(tasks, LocalPolicy(self.sampler, sampling), own)
        return episodes

    def _groups(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        size = self.options.group_size
        return [played(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def _imitate(self, episodes: Sequence[Episode]) -> Figures:
        """Only on episodes that the expert solved, where the environment can tell."""
        good = [episode for episode in played(episodes) if episode.solved or not self.setting.knows_success]
        good = [episode for episode in good if not any(turn.malformed for turn in episode.turns)]
        if good:
            return imitate(self.network, good) | self._update()
        if self.step + 1 == self.warm and not self.optimizer.schedule.updates:
            raise InputError("The expert solved no episode within the action pattern. Fix it, or pass --warm-start 0.")
        return {"tokens": 0, "grad_norm": 0.0}

    def _reinforce(self, episodes: Sequence[Episode]) -> Figures:
        learned = learn(
            self.network, self._groups(episodes), self.algorithm, self.options, self.reference, self._update
        )
        self.curriculum = self.curriculum.after(episodes)
        # Small batches make the weights swing about their trend, and the mean holds still. A young run changes too
        # fast for a long one.
        span = min(self.options.average, max((self.step + 1 - self.warm) / 4, 1))
        weights = self.network.weights()
        self.average = {name: self.average.get(name, now).lerp(now, 1 / span) for name, now in weights.items()}
        return learned | {"level": self.curriculum.levels[self.curriculum.opened - 1]}

    def _update(self) -> Figures:
        figures = self.optimizer.step()
        self.network.changed()
        self.network.watch.lap("optimizer")
        return figures

    def _new_optimizer(self, imitating: bool) -> Optimizer:
        """Each phase has its own: the moments of imitation say nothing about the gradients of rewards."""
        options, weights, monitor = self.options, self.network.trainable, self.ledger.monitor
        if not imitating:
            return Optimizer(weights, options, options.steps * options.epochs * options.minibatches, monitor)
        # Imitation cools down, so as not to end on its last batch's bias.
        cooling = partial(LambdaLR, lr_lambda=lambda done: min((done + 1) / 2, 1, (self.warm - done) / COOLING))
        options = options.model_copy(update={"learning_rate": options.warm_learning_rate, "warmup": 0})
        return Optimizer(weights, options, self.warm, monitor, schedule=cooling)

    def _record(self, phase: str, episodes: Sequence[Episode], learned: Figures) -> None:
        kept, logged = played(episodes), self.ledger.due(self.options.log_every)
        figures = summarize(kept, self.setting.knows_success)
        line: Figures = {"phase": phase, "unavailable": len(episodes) - len(kept)}
        line |= {key: figures[key] for key in figures if key not in ("tasks", "interval", "kinds", "outcomes")}
        line |= {"levels": {level: part["success"] for level, part in figures["levels"].items()}} | learned
        self.store.add(phase, self.step + 1, episodes)
        self.terminal.step(self.ledger.add(line), self.total, kept[-1], self._alerts(), logged)

    def _alerts(self) -> list[dict[str, str]]:
        return alerts(self.ledger.lines) + self.ledger.monitor.alerts

    def _validate(self) -> Figures:
        """Of the weights that would be the result. The tasks are never the verdict's, even on the same split."""
        with self.network.using(self.average):
            episodes = self._play("validation", f"{self.options.seed}/choice", lambda episode: None)
        self.store.add("validation", self.step + 1, episodes)
        whole = summarize(episodes, self.setting.knows_success)
        figures = {key: whole[key] for key in ("success", "reward")}
        merit = figures["success" if self.setting.knows_success else "reward"]
        self.ledger.validated(-merit, figures, lambda: self.average, self.optimizer)
        self.network.watch.lap("validation")
        return figures

    def _evaluate(self, phase: str, pattern: bool = True) -> list[Episode]:
        """On the same held-out tasks every time. A resumed run finds earlier evaluations in the store."""
        options, step = self.options, {"before": 0, "warm": self.warm}.get(phase, self.step)
        if not options.eval_episodes:
            return []
        if not (episodes := self.store.get(phase, step)):
            if step != self.step:
                raise InputError(f"The '{phase}' evaluation is missing from the episode store. Restore the store.")
            watch = self.terminal.evaluating(phase, options.eval_episodes)
            episodes = self._play(options.split, str(options.seed), watch, pattern)
            self.store.add(phase, step, episodes)
            self.network.watch.lap("evaluation")
        self.terminal.evaluation(phase, summarize(episodes, self.setting.knows_success))
        return episodes

    def _play(self, split: Split, seed: str, watch: Watcher, pattern: bool = True) -> list[Episode]:
        """Greedy play."""
        tasks = draw_tasks(self.options.eval_episodes, split, self.setting.levels, seed)
        policy = LocalPolicy(self.sampler, Sampling(self.options.max_new_tokens), pattern)
        self.sampler.forget()  # what is cached changes the batches, and so the rounding
        episodes = self.setting.arena.play(tasks, policy, seed, watch)
        self.sampler.forget()
        if error := outage(episodes):
            raise error
        return episodes

    def _report(self, plays: dict[str, list[Episode]]) -> Figures:
        knows = self.setting.knows_success
        evaluations = {phase: summarize(episodes, knows) for phase, episodes in plays.items() if episodes}
        seconds = [line["seconds"] for line in self.ledger.lines if line["phase"] == "reward"]
        report = {"run": str(self.run.path), "env": self.setting.arena.recipe.name, "model": self.options.model}
        return (
            report
            | {"split": self.options.split, "warm_start": self.warm, "steps": self.step - self.warm}
            | {"before": None, "after": None, "gain": None}
            | evaluations
            | ({"gain": gain(plays["before"], plays["after"], knows)} if evaluations else {})
            | ({"gain_after_warm": gain(plays["warm"], plays["after"], knows)} if "warm" in evaluations else {})
            | {"seconds_per_step": statistics.median(seconds) if seconds else None, "alerts": self._alerts()}
            | self.ledger.summary()
        )

    def _save(self) -> None:
        state = {"opened": self.curriculum.opened, "recent": list(self.curriculum.recent)}
        tensors = {"weights": self.network.weights(), "average": self.average, "reference": self.reference}
        self.ledger.save(self.optimizer, tensors, state)

    def _restore(self) -> None:
        self.optimizer = self._new_optimizer(imitating=self.step < self.warm)
        if not (checkpoint := self.ledger.hand_over()):
            return
        if checkpoint.step > self.total:
            raise InputError(f"The run has taken {checkpoint.step - self.warm} reward steps. --steps is the total.")
        self.network.assign(checkpoint.tensors["weights"])
        self.optimizer.restore(checkpoint.tensors["optimizer"])
        self.reference = dict(checkpoint.tensors.get("reference", {}))
        if average := checkpoint.tensors.get("average"):
            self.average = {name: average[name].to(weight) for name, weight in self.network.weights().items()}
        self.curriculum = replace(self.curriculum, **{key: checkpoint.state[key] for key in ("opened", "recent")})

    @contextmanager
    def _saving_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            with uninterrupted():
                self._save()
            raise stopped(self.run, self.ledger.saved) from None
