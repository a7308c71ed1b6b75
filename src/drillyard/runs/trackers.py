"""Metrics for TensorBoard and for Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

lazy import wandb
lazy from torch.utils.tensorboard import SummaryWriter

from drillyard.errors import DrillyardError, summary
from drillyard.options import StepOptions
from drillyard.runs.folder import Run

Tracker = Callable[[Mapping[str, Any]], None]  # takes a line of metrics


@contextmanager
def tracking(run: Run, options: StepOptions, step: int) -> Iterator[Tracker]:
    """`step` is the last one that the run has taken."""
    with ExitStack() as stack:
        board = stack.enter_context(_tensorboard(run, step)) if options.tensorboard else None
        remote = stack.enter_context(_wandb(run, options.wandb)) if options.wandb else None

        def track(line: Mapping[str, Any]) -> None:
            if board:
                for name, value in _numbers(line):
                    board.add_scalar(name, value, line["step"])
            if remote:
                remote.log(dict(_numbers(line)), step=line["step"])

        yield track


def _tensorboard(run: Run, step: int) -> Any:
    return SummaryWriter(run.path / "tensorboard", purge_step=step + 1)


def _wandb(run: Run, project: str) -> Any:
    try:
        return wandb.init(
            project=project, id=run.id, name=run.path.name, dir=run.path, resume="allow", config=run.config()
        )
    except wandb.Error as error:
        raise DrillyardError(
            f"Weights & Biases did not start. Run `wandb login`, then resume. {summary(error)}"
        ) from error


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and name != "signs":
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and (prefix or name != "step"):
            yield prefix + name, value
