"""What every verb does first: settle the options, find the environment and the policy."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drillyard.data.rows import Rows
from drillyard.data.sources import lasting_name
from drillyard.envs.base import Env
from drillyard.envs.loading import Recipe, find
from drillyard.envs.prompts import Prompts, with_tools
from drillyard.errors import InputError, unknown
from drillyard.learners.algorithms import find_algorithm
from drillyard.options import CheckOptions, Options, PlayOptions, ServeOptions, TrainOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Message, Sampling, Split, Task, is_served
from drillyard.rollout.loop import Arena
from drillyard.rollout.tasks import draw_tasks
from drillyard.workflows.inputs import holds_prompts, rows_of, with_functions
from drillyard.workflows.models import Model, open_model
from drillyard.workflows.settings import build, layers_of, merge

log = logging.getLogger(__name__)
EnvLike = str | os.PathLike[str] | type[Env]
PolicyLike = str | os.PathLike[str] | Callable[[list[Message]], str]
SMOKE = {
    "steps": 2,
    "warm_episodes": 4,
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
    rows: Rows | None = None

    def tasks(self, count: int, split: Split, seed: object, id: str | None = None) -> list[Task]:
        """Distinct tasks to evaluate on. With rows, there are at most as many as the split has."""
        count = min(count, len(self.rows.splits[split]) or 1) if self.rows else count
        return self.with_rows(draw_tasks(count, split, self.levels, seed, id), seed)

    def epochs(self, drawn: int) -> float:
        """How often so many tasks go through the training rows."""
        return drawn / len(self.rows.splits["train"]) if self.rows else 0.0

    def tell_grader(self, step: int, steps: int, drawn: int) -> None:
        """Reward functions for TRL may read these in `trainer_state`."""
        if grader := self.arena.grader:
            vars(grader.state).update(global_step=step, max_steps=steps, epoch=self.epochs(drawn))

    def with_rows(self, tasks: list[Task], seed: object, start: int = 0) -> list[Task]:
        """Each gets the next row of its split's stream, from `start` on."""
        if not (self.rows and tasks):
            return tasks
        rows = self.rows.take(tasks[0].split, len(tasks), seed, start)
        return [replace(task, row=row) for task, row in zip(tasks, rows, strict=True)]


def prepare[O: Options](kind: type[O], env: EnvLike | None, given: Mapping[str, Any]) -> tuple[Setting, O]:
    """A given option beats the file that `config` names, and the file beats the environment's own defaults."""
    file, given = layers_of(given)
    named = file.pop("env", None)
    if kind is not TrainOptions and "warm_start" in file:  # a run's own, of which the task is wanted
        file = {key: value for key, value in file.items() if key in Options.model_fields and key != "top_p"}
    if not (env := env or named):
        raise InputError("Name an environment, such as devops or file.py:Class.")
    env, chosen = os.fspath(env) if isinstance(env, os.PathLike) else env, merge(kind, [file, given])
    cls: type[Env]
    if prompts := isinstance(env, str) and holds_prompts(env, chosen):
        name, cls, given = lasting_name(str(env)), Prompts, given | {"data": env}
    else:
        name, cls = find(env)

    options, grader, tools = with_functions(build(kind, [*_defaults(kind, cls, chosen), file, given]), prompts)
    options, rows = rows_of(options, prompts)
    recipe = Recipe(name, with_tools(tools) if prompts else cls, options.env_options)
    arena = Arena(recipe, options.parallel, options.env_timeout, grader=grader)
    if (rules := arena.rules).notice:
        log.warning("%s", rules.notice)
    if options.level and options.level > rules.levels:
        raise InputError(f"There is no level {options.level}: the highest of {cls.__name__} is {rules.levels}.")
    for player in options.player.keys() - set(cls.asks) if cls.asks is not None else ():
        raise unknown(f"player of {cls.__name__}", player, cls.asks or ())
    levels = [options.level] if options.level else list(range(1, rules.levels + 1))
    if isinstance(options, PlayOptions) and options.task:  # a named task is the same at every level
        levels = levels[:1]
    return Setting(arena, levels, rules.knows_success or bool(options.solved), rows), options


def _defaults(kind: type[Options], cls: type[Env], chosen: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The layers under what the user has chosen."""
    if not isinstance(cls.defaults, Mapping):
        raise InputError(f"{cls.__name__}.defaults must be a dict of training options.")
    own = dict(cls.defaults)
    cold, weights = own.pop("without_warm_start", {}), own.pop("for_weights", {})
    own = merge(TrainOptions, [own])
    playing = {key: own[key] for key in own.keys() & Options.model_fields.keys() - {"top_p"}}
    if kind is ServeOptions:  # its clients choose the level
        return [playing | {"level": None}]
    if kind is not TrainOptions:  # the other names mean nothing, or something else, outside training
        return [playing]
    served = is_served(str(chosen.get("model") or own.get("model")))
    named = str(chosen.get("algorithm") or ("memory" if served else own.get("algorithm")) or "grpo")
    algorithm = None if ":" in named else find_algorithm(named)[1]
    layers = [algorithm.defaults if algorithm else {}, own, weights]
    if algorithm and algorithm.remembers and own.get("algorithm") != "memory":  # the rest suit another way to learn
        layers, cold = [algorithm.defaults, playing, {key: own[key] for key in own.keys() & {"model"}}], {}
    if chosen.get("smoke"):
        return [*layers, SMOKE | {"warm_start": int(cls.expert is not Env.expert)}]
    return [*layers, cold] if chosen.get("warm_start") in (0, "0") else layers


def find_policy(policy: PolicyLike, recipe: Recipe, options: PlayOptions | CheckOptions) -> tuple[Policy, Model | None]:
    """The policy, and the model behind it where there is one."""
    if callable(policy):
        return scripted.from_function(policy), None
    if policy == "random":
        return scripted.at_random, None
    if policy == "expert":
        if not recipe.has_expert:
            raise InputError(f"{recipe.cls.__name__} has no `expert` method. Choose another policy.")
        return scripted.expert, None
    model = open_model(policy, options)
    return model.policy(Sampling(options.max_new_tokens, options.temperature, options.top_p), options.pattern), model
