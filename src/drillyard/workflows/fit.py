"""`drillyard.fit`: supervised training of any PyTorch module."""

import math
import os
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, RandomSampler

from drillyard.data.batches import Collate, length, loader
from drillyard.errors import InputError
from drillyard.learners.module import ModuleLesson
from drillyard.machine import find_device
from drillyard.optimize.losses import Function
from drillyard.optimize.optimizer import Optimizer, OwnOptimizer, named
from drillyard.optimize.schedules import OwnSchedule
from drillyard.options import FitOptions
from drillyard.runs import config
from drillyard.runs.files import replacing
from drillyard.runs.folder import Run
from drillyard.verdict.evaluation import Figures
from drillyard.views import words
from drillyard.views.terminal import Terminal
from drillyard.workflows.course import Course
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.settings import check_step, settle

UNSIZED_EPOCH = 100  # steps between logs, validations and checkpoints where the data has no length
FREE = {"steps", "epochs", "resume", "out", "log_every", "save_every", "keep_checkpoints", "tensorboard", "wandb"}


def fit(
    module: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    collate: Collate | None = None,
    loss: str | Function | None = None,
    optimizer: str | OwnOptimizer | None = None,
    schedule: str | OwnSchedule | None = None,
    **given: Any,
) -> Figures:
    """Train `module` in place, and return a summary with its `history`. The other keywords are those of FitOptions.

    With `validation`, the module ends on its best weights. Nothing is written unless `out` names a folder.
    """
    choices = {"loss": loss, "optimizer": optimizer, "schedule": schedule}
    own: dict[str, Any] = {key: value for key, value in choices.items() if not isinstance(value, str | None)}
    options = settle(FitOptions, given | {key: value for key, value in choices.items() if key not in own})
    _check(module, options, own)
    batches, held = _loaders(data, validation, collate, options)
    options, steps = _sized(options, batches)

    if options.device:
        device = find_device(options.device)
        for part in (module, loss):
            if isinstance(part, nn.Module):
                part.to(device)
    if options.seed is not None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(options.seed)
    lesson = ModuleLesson(module, batches, held, own.get("loss"), options)
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    inner = _optimizer(list(parameters.values()), options, own.get("optimizer"))

    shapes = {name: [] if is_lazy(parameter) else list(parameter.shape) for name, parameter in parameters.items()}
    kinds = {key: getattr(value, "__name__", type(value).__name__) for key, value in own.items()}
    run = _open(options, {"batches": length(batches), "parameters": shapes, **kinds})
    with (
        run.writing() if run else nullcontext(),
        Terminal(quiet=not options.log_every) as terminal,
        torch.enable_grad(),
        _borrowed(module, inner),
    ):
        ledger = Ledger(run, options, lesson.watch)
        stepper = Optimizer(parameters, options, steps, ledger.monitor, inner, own.get("schedule"), lesson.scaler)
        report = Course(lesson, stepper, ledger, options, steps, run).teach(terminal)
        last = [line["loss"] for line in ledger.lines if line["epoch"] == ledger.lines[-1]["epoch"]]
        finite = [value for value in last if value is not None]
        report = {"run": run and str(run.path), "epochs": ledger.lines[-1]["epoch"]} | report
        report["loss"] = sum(finite) / len(finite) if finite else None
        terminal.say(words.course(report))
        if run:
            with replacing(run.path / "model.safetensors") as draft:
                save_file({name: weight.contiguous() for name, weight in lesson.weights().items()}, draft)
            run.save_report(report)
    return report | {"history": ledger.lines}


def _check(module: nn.Module, options: FitOptions, own: dict[str, Any]) -> None:
    """Refuse options that would have no effect."""
    given = options.model_fields_set
    if not isinstance(module, nn.Module) or not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("fit needs a torch.nn.Module that has trainable parameters.")
    check_step(options, validates="eval_every" not in given or options.eval_every > 0)
    if "optimizer" in own:
        if own["optimizer"] is torch.optim.LBFGS or isinstance(own["optimizer"], torch.optim.LBFGS):
            raise InputError("LBFGS computes the loss several times in a step, which fit does not. Choose another.")
        whole = isinstance(own["optimizer"], torch.optim.Optimizer)
        for name in sorted(given & {"weight_decay", "momentum", "learning_rate" * whole}):
            raise InputError(f"`{name}` does not reach an optimiser of your own. Set it there.")
    if options.label_smoothing and ("loss" in own or options.loss not in (None, "cross_entropy")):
        raise InputError("`label_smoothing` is for loss='cross_entropy'.")
    for name in ("resume", "tensorboard", "wandb"):
        if getattr(options, name) and not options.out:
            raise InputError(f"`{name}` needs a run folder. Name one with `out`.")


def _loaders(
    data: Any, validation: Any, collate: Collate | None, options: FitOptions
) -> tuple[Iterable[Any], Iterable[Any] | None]:
    def batches(rows: Any, shuffle: bool) -> Iterable[Any]:
        columns = type(rows) is list and rows and hasattr(rows[0], "shape") and not collate and options.loss != "own"
        return loader(tuple(rows) if columns else rows, options.batch_size, shuffle, collate)

    if isinstance(data, DataLoader) and isinstance(validation, DataLoader | None):
        its = {"batch_size": data.batch_size, "shuffle": isinstance(data.sampler, RandomSampler)}
        others = [name for name in its if name in options.model_fields_set and getattr(options, name) != its[name]]
        for name in others + ["collate"] * (collate not in (None, data.collate_fn)):
            raise InputError(f"`{name}` does not reach a DataLoader. Set it there.")
    return batches(data, options.shuffle), None if validation is None else batches(validation, False)


@contextmanager
def _borrowed(module: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Hand both back as they came. Otherwise the next call would start at the rate that this one ended on."""
    was_training = module.training
    rates: list[dict[str, Any]] = [
        {key: group[key] for key in ("lr", "initial_lr") if key in group} for group in optimizer.param_groups
    ]
    if not was_training:  # otherwise layers that the user has put in evaluation mode stay so
        module.train()
    try:
        yield
    finally:
        if not was_training:
            module.eval()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group.pop("initial_lr", None)
            group.update(rate)


def _sized(options: FitOptions, batches: Iterable[Any]) -> tuple[FitOptions, int]:
    """The options with their intervals, and the steps in all."""
    count = length(batches)
    if count == 0:
        raise InputError("The data is empty.")
    if count is None and not options.steps:
        raise InputError("The data has no length, so its epochs cannot be counted. Give `steps`.")
    epoch = math.ceil(count / options.accumulation) if count else UNSIZED_EPOCH
    intervals = dict.fromkeys({"eval_every", "log_every", "save_every"} - options.model_fields_set, epoch)
    return options.model_copy(update=intervals), options.steps or options.epochs * epoch


def _optimizer(parameters: list[nn.Parameter], options: FitOptions, own: OwnOptimizer | None) -> torch.optim.Optimizer:
    if own is None:
        return named(parameters, options, language=False)
    if isinstance(own, torch.optim.Optimizer):
        return own
    rate = {"lr": options.learning_rate} if "learning_rate" in options.model_fields_set else {}
    if not (callable(own) and isinstance(made := own(parameters, **rate), torch.optim.Optimizer)):
        raise InputError("`optimizer` must be a name, a PyTorch optimiser, or a function from parameters to one.")
    return made


def _open(options: FitOptions, about: dict[str, Any]) -> Run | None:
    """A new run folder, or the one to resume, which must have been made by the same call."""
    if not options.out:
        return None
    path, settings = Path(os.path.expanduser(options.out)), dict(options) | about | {"out": None, "resume": None}
    if not (options.resume and (path / "run.json").exists()):
        return Run.create(path, "fit", settings)
    run = Run(path)
    if run.verb != "fit":
        raise InputError(f"{path} was not made by fit. Choose another `out`.")
    saved = run.config()
    for name in sorted(settings.keys() - FREE, key=lambda name: name not in about):
        if saved.get(name) != settings[name] and not any(config.withheld(saved.get(name))):
            raise InputError(f"The run in {path} had other {name}. Resume with the same module, data and options.")
    return run
