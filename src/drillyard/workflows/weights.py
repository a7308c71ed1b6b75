"""Training that changes a model's weights: imitation first, then any algorithm with a gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from drillyard import team
from drillyard.learners.algorithms import Algorithm
from drillyard.learners.imitation import imitate
from drillyard.learners.reinforce import learn
from drillyard.model.loading import load_player, settings_of
from drillyard.model.network import Network
from drillyard.model.sampler import Sampler
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import TrainOptions
from drillyard.policies.base import Policy
from drillyard.policies.local import LocalPolicy
from drillyard.records import Episode, Group, Sampling
from drillyard.runs.checkpoints import Checkpoint
from drillyard.runs.files import replacing
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.models import local_model

COOLING = 3  # the last imitation steps, over which the learning rate falls


def save_weights(network: Network, folder: Path, full: bool) -> None:
    if team.leads():
        with replacing(folder / ("model" if full else "adapter")) as draft:
            network.save(draft)


class WeightLearner:
    optimizer: Optimizer

    def __init__(self, options: TrainOptions, algorithm: Algorithm) -> None:
        self.options, self.algorithm, self.warm = options, algorithm, options.warm_start or 0
        self.network = load_player(options.model, options)
        if algorithm.has_critic:
            self.network.add_value_head(Path(options.model))
        self.model, self.watch = local_model(self.network, options.model), self.network.watch
        self._exploring, self._testing = Sampler(self.network, records=True), Sampler(self.network)
        self.start = self.network.snapshot() if "self" in options.player.values() else {}
        self.reference: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}

    def settings(self) -> dict[str, Any]:
        return settings_of(self.options, self.network)

    def describe(self) -> str:
        return self.network.describe()

    def restore(self, ledger: Ledger, checkpoint: Checkpoint | None) -> None:
        self.ledger = ledger
        self.optimizer = self._new_optimizer(imitating=ledger.step < self.warm)
        if checkpoint:
            self.network.assign(checkpoint.tensors["weights"])
            self.optimizer.restore(checkpoint.tensors["optimizer"])
            self.reference = dict(checkpoint.tensors.get("reference", {}))
            if average := checkpoint.tensors.get("average"):
                self.average = {name: average[name].to(weight) for name, weight in self.network.weights().items()}

    def explorer(self) -> Policy:
        options = self.options
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, options.min_new_tokens)
        return LocalPolicy(self._exploring, sampling)

    def greedy(self, pattern: bool) -> Policy:
        self.network.recorder.release()  # or the tape would wait beside the evaluation's cache
        return LocalPolicy(self._testing, Sampling(self.options.max_new_tokens), pattern)

    def rest(self) -> None:
        self._exploring.forget()
        self._testing.forget()

    def imitate(self, episodes: Sequence[Episode]) -> Figures:
        return imitate(self.network, episodes) | self._update() if episodes else {"tokens": 0, "grad_norm": 0.0}

    def reinforce(self, groups: Sequence[Group]) -> Figures:
        if self.ledger.step == self.warm:
            self.optimizer = self._new_optimizer(imitating=False)
            self.reference = self.network.snapshot() if self.options.kl else {}
        learned = learn(self.network, groups, self.algorithm, self.options, self.reference, self._update)
        self.network.recorder.forest = None  # a step without an update leaves its recording
        # Small batches make the weights swing about their trend, and the mean holds still. A young run changes too
        # fast for a long one.
        span = min(self.options.average, max((self.ledger.step + 1 - self.warm) / 4, 1))
        weights = self.network.weights()
        self.average = {name: self.average.get(name, now).lerp(now, 1 / span) for name, now in weights.items()}
        return learned

    def validate(self, measure: Callable[[], tuple[float, Figures]]) -> Figures:
        """Of the weights that would be the result."""
        with self.network.using(self.average):
            merit, figures = measure()
        self.ledger.validated(-merit, figures, lambda: self.average, self.optimizer)
        return figures

    def save(self, state: Figures) -> None:
        tensors = {"weights": self.network.weights(), "average": self.average, "reference": self.reference}
        self.ledger.save(self.optimizer, tensors, state)

    def finish(self, folder: Path) -> None:
        self.network.assign(self.ledger.best.weights or self.average or self.network.weights())
        save_weights(self.network, folder, self.options.full)

    def _update(self) -> Figures:
        figures = self.optimizer.step()
        self.network.changed()
        self.watch.lap("optimizer")
        return figures

    def _new_optimizer(self, imitating: bool) -> Optimizer:
        """Each phase has its own: the moments of imitation say nothing about the gradients of rewards."""
        options, weights, monitor = self.options, self.network.trainable, self.ledger.monitor
        if not imitating:
            updates = options.steps * options.epochs * options.minibatches
            return Optimizer(weights, options, updates, monitor, scaler=self.network.scaler)
        # Imitation cools down, so as not to end on its last batch's bias.
        cooling = partial(LambdaLR, lr_lambda=lambda done: min((done + 1) / 2, 1, (self.warm - done) / COOLING))
        options = options.model_copy(update={"learning_rate": options.warm_learning_rate, "warmup": 0})
        return Optimizer(weights, options, self.warm, monitor, schedule=cooling, scaler=self.network.scaler)
