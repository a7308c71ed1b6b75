"""Train a small language model to act, on the machine you have, and see proof that it learned."""

from drillyard.envs.base import Env
from drillyard.envs.gym import from_gym
from drillyard.errors import DrillyardError, InputError, Unavailable
from drillyard.records import Action, Episode, Step, Task, ToolCall
lazy from drillyard.envs.loading import make
lazy from drillyard.workflows.check import check
lazy from drillyard.workflows.episodes import episodes
lazy from drillyard.workflows.evaluate import evaluate
lazy from drillyard.workflows.export import export
lazy from drillyard.workflows.fit import fit
lazy from drillyard.workflows.play import play
lazy from drillyard.workflows.push import push
lazy from drillyard.workflows.report import report
lazy from drillyard.workflows.resume import resume
lazy from drillyard.workflows.serve import serve
lazy from drillyard.workflows.sft import sft
lazy from drillyard.workflows.speaker import load
lazy from drillyard.workflows.train import train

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
