"""What the training loop needs of whatever learns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from drillyard.machine import Stopwatch
from drillyard.policies.base import Policy
from drillyard.records import Episode, Group
from drillyard.runs.checkpoints import Checkpoint
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.models import Model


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
        """Free what playing has cached, but for what the backward pass will reuse."""

    def imitate(self, episodes: Sequence[Episode]) -> Figures: ...

    def reinforce(self, groups: Sequence[Group]) -> Figures: ...

    def validate(self, measure: Callable[[], tuple[float, Figures]]) -> Figures:
        """`measure` plays validation tasks, and gives a merit with its figures."""

    def save(self, state: Figures) -> None:
        """Write a checkpoint that also holds the loop's own `state`."""

    def finish(self, folder: Path) -> None:
        """Become the run's result, and write that."""
