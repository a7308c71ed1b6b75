"""From keywords and a config file to checked options."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from drillyard import team
from drillyard.errors import InputError, unknown
from drillyard.options import StepOptions, Strict, TrainOptions
from drillyard.runs import config

Layer = Mapping[str, Any]


def layers_of(given: Layer) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the file that `config` names says, and the other keywords."""
    given = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
    path = given.pop("config", None)
    file: dict[str, Any] = {}
    for key, value in team.led(lambda: config.read(Path(os.path.expanduser(path)))).items() if path else ():
        if (name := key.lower().replace("-", "_")) in file:
            raise InputError(f"The config file {path} gives '{name}' twice, in two spellings. Keep one.")
        file[name] = value
    return file, given


def settle[O: Strict](kind: type[O], given: Layer) -> O:
    return build(kind, layers_of(given))


def build[O: Strict](kind: type[O], layers: Sequence[Layer]) -> O:
    values = merge(kind, layers)
    for key in config.withheld(values):
        flag = f"-e {key.split('.')[1]}=..." if key.startswith("env_options.") else f"--{key.split('.')[0]}"
        raise InputError(f"'{key}' was not saved, because it may be a secret or is no TOML value. Pass {flag} again.")
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name, shown = first["loc"][0], repr(first["input"])[:200]
        raise InputError(f"The option '{name}' cannot be {shown}. {first['msg']}.") from None


def merge(kind: type[Strict], layers: Sequence[Layer]) -> dict[str, Any]:
    """Later layers win. None leaves an option as it was."""
    values: dict[str, Any] = {}
    length = "episodes" if kind is TrainOptions else "epochs"  # the other way to say how long a run is
    for layer in layers:
        layer = {key.replace("-", "_"): value for key, value in layer.items() if value is not None}
        for key in layer.keys() - kind.model_fields.keys():
            raise unknown("option", key, kind.model_fields)
        if {"steps", length} <= layer.keys():
            raise InputError(f"Give either steps or {length}, not both.")
        if layer.keys() & {"steps", length}:
            values = {key: value for key, value in values.items() if key not in ("steps", length)}
        if not isinstance(own := layer.get("env_options", {}), Mapping):
            raise InputError("env_options must be a table of keywords for the environment's constructor.")
        if "env_options" in layer:
            layer["env_options"] = {**values.get("env_options", {}), **own}
        for key, value in layer.items():
            annotation = kind.model_fields[key].annotation
            types = {get_origin(each) or each for each in (annotation, *get_args(annotation))}
            if isinstance(value, str) and (Literal in types or key in ("optimizer", "schedule", "loss", "device")):
                layer[key] = value.lower()
            if isinstance(value, bool) and types & {int, float} and bool not in types:
                raise InputError(f"The option '{key}' takes a number, not {str(value).lower()}.")
        values |= layer
    return values


def shared_options(options: Strict) -> dict[str, float]:
    """The numbers, which all processes of a run must agree on. Paths and memory may differ from machine to machine."""
    return {name: value for name, value in options if isinstance(value, int | float) and name != "memory"}


def check_step(options: StepOptions, validates: bool) -> None:
    """Refuse options of the optimiser step that could have no effect."""
    if not validates and (options.patience or options.schedule == "plateau"):
        raise InputError("Patience and the plateau schedule act on validations. Set how often with --eval-every.")
    if options.momentum and options.optimizer not in ("sgd", "rmsprop"):
        raise InputError("Momentum is for the sgd and rmsprop optimisers.")
    changed = [name for name, field in type(options).model_fields.items() if getattr(options, name) != field.default]
    for name, schedules in {"decay": ("step", "exponential", "plateau"), "decay_every": ("step", "plateau")}.items():
        if name in changed and options.schedule not in schedules:
            raise InputError(f"The option '{name}' is for the {' or '.join(schedules)} schedule. Choose one of them.")
    for name in changed if "full" in changed else ():
        if name.startswith("lora_") and name != "lora_rank":
            raise InputError(f"The option '{name}' is for an adapter, and --full trains none. Leave one out.")
    for name in ("tensorboard", "wandb"):
        if getattr(options, name) and not importlib.util.find_spec(name):
            raise InputError(f"The option '{name}' needs its package. Run: pip install {name}")
