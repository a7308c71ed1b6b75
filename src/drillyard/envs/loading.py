"""From an environment's name to its class."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from drillyard.envs.base import Env
from drillyard.errors import InputError, blame, unknown
lazy from drillyard.envs.remote.discovery import discover

BUILT_IN = {name: f"drillyard.envs.{name}.env:{name.title()}" for name in ("devops", "detective", "code")}


@dataclass(frozen=True)
class Recipe:
    """How to make instances of an environment. `name` finds the class again in another process."""

    name: str
    cls: type[Env]
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        signature = signature_of(self.cls)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            for key in self.options.keys() - signature.parameters.keys():
                raise unknown(f"{self.cls.__name__} option", key, signature.parameters)
        try:
            signature.bind(**self.options)
        except TypeError as error:
            raise InputError(f"{self.cls.__name__} cannot be made: {error}. Pass it as -e KEY=VALUE.") from None

    @property
    def has_expert(self) -> bool:
        return self.cls.expert is not Env.expert

    @property
    def has_score(self) -> bool:
        return inspect.getattr_static(self.cls, "score") is not vars(Env)["score"]

    def make(self) -> Env:
        return self.cls(**self.options)


def make(name: str | type[Env], /, **options: Any) -> Env:
    """An instance of the environment `name`, with `options` for its constructor."""
    return Recipe(*find(name), options).make()


def find(env: str | type[Env]) -> tuple[str, type[Env]]:
    """The full name and the class of `devops`, `file.py:Class`, `package.module:Class`, a URL or a class."""
    if not isinstance(env, str):
        cls = _checked(env, repr(env))
        return f"{cls.__module__}:{cls.__qualname__}", cls
    if env.startswith(("http://", "https://", "ws://", "wss://")):
        return env, discover(env)
    if env.endswith(".py"):
        raise InputError(f"Name the class too, as in {env}:MyEnv.")
    if not BUILT_IN.get(env, env).rpartition(":")[0]:
        raise InputError(f"{unknown('environment', env, BUILT_IN)} Your own is file.py:Class, or a file of prompts.")
    name, value = find_member(BUILT_IN.get(env, env), "class", _is_env, "drillyard.resume(run, env=Class)")
    return env if env in BUILT_IN else name, _checked(value, name)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations stay text, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING)


def find_member(name: str, what: str, suits: Callable[[object], bool], by_hand: str) -> tuple[str, Any]:
    """What `file.py:member` or `package.module:member` names, and a name that finds it from any folder."""
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py"):
        path = Path(os.path.expanduser(source)).resolve()
        if not path.is_file():
            raise InputError(f"The file {source} does not exist.")
        name = f"{path}:{attribute}"
    with blame(f"Importing {source}"):
        module = _import_file(path) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, attribute):
        if source == "__main__" or "<" in attribute:
            raise InputError(f"{attribute} has no file of its own. Pass the {what}: {by_hand}.")
        raise unknown(f"{what} of {source}", attribute, [key for key, value in vars(module).items() if suits(value)])
    return name, getattr(module, attribute)


def find_function(choice: object, keyword: str) -> tuple[str, Callable[..., Any]]:
    """The full name and the function of `file.py:function`, `package.module:function`, or a function."""
    if callable(choice):
        return f"{getattr(choice, '__module__', '')}:{getattr(choice, '__qualname__', '<locals>')}", choice
    if not isinstance(choice, str) or not choice.rpartition(":")[0]:
        raise InputError(f"--{keyword} takes file.py:function or package.module:function, not {choice!r}.")
    name, function = find_member(choice, "function", callable, f"drillyard.resume(run, {keyword}=function)")
    if not callable(function):
        raise InputError(f"{choice} is not a function.")
    return name, function


def _is_env(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Env) and value is not Env


def _checked(value: Any, name: str) -> type[Env]:
    if not _is_env(value):
        raise InputError(f"{name} is not an environment class. Give a subclass of drillyard.Env.")
    cls: type[Env] = value
    for method in ("reset", "step"):
        if getattr(cls, method) is getattr(Env, method):
            raise InputError(f"{cls.__name__} needs a `{method}` method.")
    return cls


def _import_file(path: Path) -> ModuleType:
    """Import under a name of its own, so that a file called `random.py` or `code.py` replaces no module."""
    name = f"drillyard_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the file's own neighbours
    spec.loader.exec_module(module)
    return module
