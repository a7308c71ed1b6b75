"""What every verb does first: settle the options, find the environment and the policy."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from drillyard.envs.base import Env
from drillyard.envs.loading import Recipe, find
from drillyard.errors import InputError, unknown
from drillyard.options import Options, PlayOptions, TrainOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Message
from drillyard.rollout.loop import Arena
from drillyard.runs import config

O = TypeVar("O", bound=Options)  # noqa: E741
EnvLike = str | os.PathLike[str] | type[Env]
PolicyLike = str | os.PathLike[str] | Callable[[list[Message]], str]
SMOKE = {
    "steps": 2,
    "warm_episodes": 2,
    "tasks_per_step": 2,
    "group_size": 2,
    "eval_episodes": 3,
    "save_every": 1,
}


@dataclass(frozen=True)
class Setting:
    """An environment that is ready to play."""

    arena: Arena
    levels: Sequence[int]
    knows_success: bool


def prepare(kind: type[O], env: EnvLike | None, given: Mapping[str, Any]) -> tuple[Setting, O]:
    """A given option beats the file that `config` names, and the file beats the environment's own defaults."""
    given = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
    file = config.read(Path(os.path.expanduser(path))) if (path := given.pop("config", None)) else {}
    named = file.pop("env", None)
    if not (env := env or named):
        raise InputError("Name an environment, such as devops or file.py:Class.")
    name, cls = find(os.fspath(env) if isinstance(env, os.PathLike) else env)

    values = _merge(kind, [*_defaults(kind, cls, _merge(kind, [file, given])), file, given])
    for key in config.withheld(values):
        flag = f"-e {key.split('.')[1]}=..." if key.startswith("env_options.") else f"--{key}"
        raise InputError(f"'{key}' was not saved, because it may be a secret or is no TOML value. Pass {flag} again.")
    try:
        options = kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The option '{first['loc'][0]}' cannot be {first['input']!r}. {first['msg']}.") from None

    arena = Arena(Recipe(name, cls, options.env_options), options.parallel, options.env_timeout)
    rules = arena.rules
    if options.level and options.level > rules.levels:
        raise InputError(f"There is no level {options.level}: the highest of {cls.__name__} is {rules.levels}.")
    levels = [options.level] if options.level else list(range(1, rules.levels + 1))
    if isinstance(options, PlayOptions) and options.task:  # a named task is the same at every level
        levels = levels[:1]
    return Setting(arena, levels, rules.knows_success), options


def _defaults(kind: type[Options], cls: type[Env], chosen: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The layers under what the user has chosen."""
    if not isinstance(cls.defaults, Mapping):
        raise InputError(f"{cls.__name__}.defaults must be a dict of training options.")
    own = dict(cls.defaults)
    cold = own.pop("without_warm_start", {})
    own = _merge(TrainOptions, [own])
    if kind is not TrainOptions:  # these names mean something else in evaluation
        return [{key: own[key] for key in own.keys() & kind.model_fields.keys() - {"temperature", "top_p", "episodes"}}]
    if chosen.get("smoke"):
        return [own, SMOKE | {"warm_start": int(cls.expert is not Env.expert)}]
    return [own, cold] if chosen.get("warm_start") in (0, "0") else [own]


def _merge(kind: type[Options], layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win. None leaves an option as it was."""
    values: dict[str, Any] = {}
    for layer in layers:
        layer = {key.replace("-", "_"): value for key, value in layer.items() if value is not None}
        for key in layer.keys() - kind.model_fields.keys():
            raise unknown("option", key, kind.model_fields)
        if {"steps", "episodes"} <= layer.keys():
            raise InputError("Give either steps or episodes, not both.")
        if "steps" in layer:
            values.pop("episodes", None)
        if not isinstance(own := layer.get("env_options", {}), Mapping):
            raise InputError("env_options must be a table of keywords for the environment's constructor.")
        if "env_options" in layer:
            layer["env_options"] = {**values.get("env_options", {}), **own}
        values |= layer
    return values


def find_policy(policy: PolicyLike, recipe: Recipe, options: PlayOptions) -> Policy:
    if callable(policy):
        return scripted.from_function(policy)
    if policy == "random":
        return scripted.at_random
    if policy == "expert":
        if not recipe.has_expert:
            raise InputError(f"{recipe.cls.__name__} has no `expert` method. Choose another policy.")
        return scripted.expert

    # Only now is torch needed, which takes seconds to import.
    from drillyard.runs.folder import model_source

    source = model_source(os.fspath(policy))

    from drillyard.model.loading import load_network
    from drillyard.model.sampler import Sampler, Sampling
    from drillyard.policies.local import LocalPolicy

    sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p)
    return LocalPolicy(Sampler(load_network(source, options)), sampling, options.pattern)
