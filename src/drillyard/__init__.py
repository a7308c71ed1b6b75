"""Train a small language model to act, on the machine you have, and see proof that it learned."""

import importlib
from typing import TYPE_CHECKING, Any

from drillyard.envs.base import Env
from drillyard.envs.gym import from_gym
from drillyard.errors import DrillyardError, InputError, Unavailable
from drillyard.records import Action, Episode, Step, Task, ToolCall

if TYPE_CHECKING:
    from drillyard.envs.loading import make
    from drillyard.workflows.check import check
    from drillyard.workflows.episodes import episodes
    from drillyard.workflows.evaluate import evaluate
    from drillyard.workflows.export import export
    from drillyard.workflows.fit import fit
    from drillyard.workflows.play import play
    from drillyard.workflows.push import push
    from drillyard.workflows.report import report
    from drillyard.workflows.resume import resume
    from drillyard.workflows.serve import serve
    from drillyard.workflows.sft import sft
    from drillyard.workflows.speaker import load
    from drillyard.workflows.train import train

__all__ = [
    "Action",
    "DrillyardError",
    "Env",
    "Episode",
    "InputError",
    "Step",
    "Task",
    "ToolCall",
    "Unavailable",
    "check",
    "episodes",
    "evaluate",
    "export",
    "fit",
    "from_gym",
    "load",
    "make",
    "play",
    "push",
    "report",
    "resume",
    "serve",
    "sft",
    "train",
]

# The verbs load on first use, so that an environment's file imports nothing heavy.
_VERBS = {
    "make": "envs.loading",
    "evaluate": "workflows.evaluate",
    "check": "workflows.check",
    "episodes": "workflows.episodes",
    "report": "workflows.report",
    "export": "workflows.export",
    "push": "workflows.push",
    "fit": "workflows.fit",
    "load": "workflows.speaker",
    "sft": "workflows.sft",
    "play": "workflows.play",
    "resume": "workflows.resume",
    "serve": "workflows.serve",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _VERBS:
        raise AttributeError(f"module 'drillyard' has no attribute '{name}'")
    return getattr(importlib.import_module(f"drillyard.{_VERBS[name]}"), name)
