"""The training loop: evaluate, imitate the expert, learn from rewards, evaluate again."""

import logging
import shlex
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from drillyard.errors import InputError
from drillyard.learners import grpo
from drillyard.learners.imitation import imitate
from drillyard.model.kernels import best_precision
from drillyard.model.loading import load_network
from drillyard.model.network import Network
from drillyard.model.sampler import Sampler, Sampling
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import TrainOptions
from drillyard.policies import scripted
from drillyard.policies.local import LocalPolicy
from drillyard.records import Episode
from drillyard.report.page import write_views
from drillyard.report.terminal import Terminal
from drillyard.rollout.tasks import Curriculum, draw_tasks
from drillyard.runs import checkpoints
from drillyard.runs.files import replacing
from drillyard.runs.folder import Run
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import Figures, gain, outage, played, summarize
from drillyard.workflows.setup import Setting

log = logging.getLogger(__name__)
WARMUP = 3  # updates over which the learning rate rises
PATIENCE = 3  # tries at a step whose episodes are mostly set aside


def start(options: TrainOptions, rehearsal: Sequence[Episode]) -> tuple[TrainOptions, Network]:
    """The model of a new run, and its options with what the machine and the model decide, so that they are saved."""
    if options.full and options.precision == "bfloat16":
        raise InputError("Updates to bfloat16 weights are lost to rounding. Use --full with --precision float32.")
    if options.precision == "auto":
        options = options.model_copy(update={"precision": "float32" if options.full else best_precision()})
    network = load(options)
    rank = network.lora_rank or options.lora_rank
    if rank != options.lora_rank and "lora_rank" in options.model_fields_set:
        raise InputError(f"The model is an adapter of rank {rank}, which goes on training. Leave out --lora-rank.")
    for episode in played(rehearsal):  # a task that does not fit the context
        network.chat.prompt(replace(episode, turns=()), options.max_new_tokens)
    return options.model_copy(update={"lora_rank": rank}), network


def load(options: TrainOptions) -> Network:
    return load_network(options.model, options, 0 if options.full else options.lora_rank, options.seed)


class Trainer:
    """Steps are numbered from 1 through both phases. Every random draw follows from the seed and the step's number."""

    def __init__(self, run: Run, setting: Setting, options: TrainOptions, network: Network) -> None:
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
        self.step = self.saved = 0
        self._restore()
        self.store.drop_after(self.step)
        self.metrics = run.rewind_metrics(self.step)

    def train(self) -> Figures:
        with self.terminal, self._saving_on_interrupt():
            self.terminal.begin(self.run.path, self.options, self.network.describe(), self.step)
            plays = {"before": self._evaluate("before", 0)}
            self._advance(self.warm)
            if self.warm:
                plays["warm"] = self._evaluate("warm", self.warm)
            self._advance(self.total)
            self.network.assign(self.average or self.network.weights())
            with replacing(self.run.path / ("model" if self.options.full else "adapter")) as draft:
                self.network.save(draft)
            plays["after"] = self._evaluate("after", self.total)
            if any(turn.pattern for episode in plays["after"] for turn in episode.turns):
                plays["without_pattern"] = self._evaluate("without_pattern", self.total, pattern=False)
            report = self._report(plays)
            write_views(self.run.path, report, self.metrics)
            self.run.save_report(report)
        return report

    def _advance(self, until: int) -> None:
        self.terminal.training("imitating" if until == self.warm else "learning from rewards", until - self.step)
        while self.step < until:
            started, imitating = time.perf_counter(), self.step < self.warm
            if self.step in (0, self.warm):
                self.optimizer = self._new_optimizer(imitating)
            if self.step == self.warm and self.options.kl:
                self.reference = self.network.snapshot()
            episodes = self._collect(imitating)
            self.sampler.forget()  # the backward pass needs the room
            with _uninterrupted():
                learned = self._imitate(episodes) if imitating else self._reinforce(episodes)
                self._record("imitation" if imitating else "reward", episodes, learned, time.perf_counter() - started)
                if self.step % self.options.save_every == 0 or self.step == until:
                    self._save()

    def _collect(self, imitating: bool) -> list[Episode]:
        options, arena = self.options, self.setting.arena
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, options.min_new_tokens)
        for attempt in range(PATIENCE):
            seed = f"{options.seed}/{self.step}/{attempt}"
            if imitating:
                turn = self.step % len(self.setting.levels)
                levels = [*self.setting.levels[turn:], *self.setting.levels[:turn]]
                episodes = arena.play(draw_tasks(options.warm_episodes, "train", levels, seed), scripted.expert, seed)
            else:
                tasks = self.curriculum.tasks(options.tasks_per_step * options.accumulation, seed)
                tasks = [task for task in tasks for _ in range(options.group_size)]
                episodes = self.batches.play(tasks, LocalPolicy(self.sampler, sampling), seed)
            if not (error := outage(episodes)):
                return episodes
            log.warning("%s", error)
        assert error
        raise error

    def _imitate(self, episodes: Sequence[Episode]) -> Figures:
        """Only on episodes that the expert solved, where the environment can tell."""
        good = [episode for episode in played(episodes) if episode.solved or not self.setting.knows_success]
        good = [episode for episode in good if not any(turn.malformed for turn in episode.turns)]
        if good:
            return imitate(self.network, good) | {"grad_norm": self._update()}
        if self.step + 1 == self.warm and not self.optimizer.updates:
            raise InputError("The expert solved no episode within the action pattern. Fix it, or pass --warm-start 0.")
        return {"tokens": 0, "grad_norm": 0.0}

    def _reinforce(self, episodes: Sequence[Episode]) -> Figures:
        size = self.options.group_size
        groups = [played(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        learned = grpo.learn(self.network, groups, self.options, self.reference, self._update)
        self.curriculum = self.curriculum.after(episodes)
        # Small batches make the weights swing about their trend, and the mean holds still. A young run changes too
        # fast for a long one.
        span = min(self.options.average, max((self.step + 1 - self.warm) / 4, 1))
        weights = self.network.weights()
        self.average = {name: self.average.get(name, now).lerp(now, 1 / span) for name, now in weights.items()}
        return learned | {"level": self.curriculum.levels[self.curriculum.opened - 1]}

    def _update(self) -> float:
        norm = self.optimizer.step()
        self.network.changed()
        return norm

    def _new_optimizer(self, imitating: bool) -> Optimizer:
        """Each phase has its own: the moments of imitation say nothing about the gradients of rewards."""

        def rate(update: int) -> float:
            """Imitation cools down, so as not to end on its last batch's bias. Reward steps can always be extended."""
            if imitating:
                return self.options.warm_learning_rate * min(update / 2, 1, (self.warm + 1 - update) / WARMUP)
            return self.options.learning_rate * min(update / WARMUP, 1)

        return Optimizer(self.network.trainable, rate, self.options.max_grad_norm)

    def _record(self, phase: str, episodes: Sequence[Episode], learned: Figures, seconds: float) -> None:
        self.step += 1
        kept = played(episodes)
        figures = summarize(kept, self.setting.knows_success)
        line = {"step": self.step, "phase": phase, "seconds": seconds, "unavailable": len(episodes) - len(kept)}
        line |= {key: figures[key] for key in figures if key not in ("tasks", "interval", "kinds", "outcomes")}
        line |= {"levels": {level: part["success"] for level, part in figures["levels"].items()}} | learned
        self.store.add(phase, self.step, episodes)
        self.run.append_metrics(line)
        self.metrics.append(line)
        self.terminal.step(line, self.total, kept[-1], alerts(self.metrics))

    def _evaluate(self, phase: str, step: int, pattern: bool = True) -> list[Episode]:
        """Greedy play on the same held-out tasks every time. A resumed run finds earlier evaluations in the store."""
        options = self.options
        if not options.eval_episodes:
            return []
        if not (episodes := self.store.get(phase, step)):
            if step != self.step:
                raise InputError(f"The '{phase}' evaluation is missing from the episode store. Restore the store.")
            tasks = draw_tasks(options.eval_episodes, options.split, self.setting.levels, options.seed)
            policy = LocalPolicy(self.sampler, Sampling(options.max_new_tokens), pattern)
            watch = self.terminal.evaluating(phase, len(tasks))
            self.sampler.forget()  # what is cached changes the batches, and so the rounding
            episodes = self.setting.arena.play(tasks, policy, str(options.seed), watch)
            self.sampler.forget()
            if error := outage(episodes):
                raise error
            self.store.add(phase, step, episodes)
        self.terminal.evaluation(phase, summarize(episodes, self.setting.knows_success))
        return episodes

    def _report(self, plays: dict[str, list[Episode]]) -> Figures:
        knows = self.setting.knows_success
        evaluations = {phase: summarize(episodes, knows) for phase, episodes in plays.items() if episodes}
        seconds = [line["seconds"] for line in self.metrics if line["phase"] == "reward"]
        report = {"run": str(self.run.path), "env": self.setting.arena.recipe.name, "model": self.options.model}
        return (
            report
            | {"split": self.options.split, "warm_start": self.warm, "steps": self.options.steps}
            | {"before": None, "after": None, "gain": None}
            | evaluations
            | ({"gain": gain(plays["before"], plays["after"], knows)} if evaluations else {})
            | ({"gain_after_warm": gain(plays["warm"], plays["after"], knows)} if "warm" in evaluations else {})
            | {"seconds_per_step": statistics.median(seconds) if seconds else None, "alerts": alerts(self.metrics)}
        )

    def _save(self) -> None:
        state = {"opened": self.curriculum.opened, "recent": list(self.curriculum.recent)}
        tensors = {"weights": self.network.weights(), "optimizer": self.optimizer.state(), "average": self.average}
        checkpoint = checkpoints.Checkpoint(self.step, state, tensors | {"reference": self.reference})
        checkpoints.save(self.run.checkpoints, checkpoint, self.options.keep_checkpoints)
        self.saved = self.step

    def _restore(self) -> None:
        checkpoint = checkpoints.latest(self.run.checkpoints)
        self.optimizer = self._new_optimizer(imitating=(checkpoint.step if checkpoint else 0) < self.warm)
        if not checkpoint:
            return
        if checkpoint.step > self.total:
            raise InputError(f"The run has taken {checkpoint.step - self.warm} reward steps. --steps is the total.")
        self.step = self.saved = checkpoint.step
        self.network.assign(checkpoint.tensors["weights"])
        self.optimizer.restore(checkpoint.tensors["optimizer"])
        self.reference = dict(checkpoint.tensors.get("reference", {}))
        self.average = dict(checkpoint.tensors.get("average", {}))
        self.curriculum = replace(self.curriculum, **checkpoint.state)

    @contextmanager
    def _saving_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self.step > self.saved:
                with _uninterrupted():
                    self._save()
            command = shlex.join(["drillyard", "resume", str(self.run.path)])
            raise KeyboardInterrupt(f"Stopped and saved at step {self.step}. Continue with: {command}") from None


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the weights, the optimiser and the records agree again."""
    if threading.current_thread() is not threading.main_thread():  # which alone receives signals
        yield
        return
    held = []
    previous = signal.signal(signal.SIGINT, lambda *_: held.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        signal.raise_signal(signal.SIGINT)
