"""What every verb does first: settle the options, find the environment and the policy."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from drillyard.data.files import READERS
from drillyard.data.rows import Rows, read_task_rows
from drillyard.data.sources import lasting_name
from drillyard.envs.base import Env
from drillyard.envs.loading import BUILT_IN, Recipe, find, find_function
from drillyard.envs.prompts import Prompts, with_tools
from drillyard.errors import InputError, unknown
from drillyard.learners.algorithms import find_algorithm
from drillyard.options import CheckOptions, EvalOptions, Options, PlayOptions, ServeOptions, TrainOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Message, Sampling, Split, Task, is_served
from drillyard.rollout.loop import Arena
from drillyard.rollout.rewards import Grader
from drillyard.rollout.tasks import draw_tasks
from drillyard.workflows.models import Model, open_model
from drillyard.workflows.settings import build, layers_of, merge

log = logging.getLogger(__name__)
O = TypeVar("O", bound=Options)  # noqa: E741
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

    def with_rows(self, tasks: list[Task], seed: object, start: int = 0) -> list[Task]:
        """Each gets the next row of its split's stream, from `start` on."""
        if not (self.rows and tasks):
            return tasks
        rows = self.rows.take(tasks[0].split, len(tasks), seed, start)
        return [replace(task, row=row) for task, row in zip(tasks, rows, strict=True)]


def prepare(kind: type[O], env: EnvLike | None, given: Mapping[str, Any]) -> tuple[Setting, O]:
    """A given option beats the file that `config` names, and the file beats the environment's own defaults."""
    file, given = layers_of(given)
    named = file.pop("env", None)
    if not (env := env or named):
        raise InputError("Name an environment, such as devops or file.py:Class.")
    env, chosen = os.fspath(env) if isinstance(env, os.PathLike) else env, merge(kind, [file, given])
    cls: type[Env]
    if prompts := isinstance(env, str) and _holds_prompts(env, chosen):
        name, cls, given = lasting_name(str(env)), Prompts, given | {"data": env}
    else:
        name, cls = find(env)

    options, grader, tools = _with_functions(build(kind, [*_defaults(kind, cls, chosen), file, given]), prompts)
    options, rows = _with_rows(options, prompts)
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


def _holds_prompts(env: str, chosen: Mapping[str, Any]) -> bool:
    """A data file does, and so does a folder or a Hub data set that comes with a function to grade it."""
    graded = chosen.get("reward") or chosen.get("solved")
    if (
        env in BUILT_IN
        or "://" in env
        or not (Path(env).suffix.lower() in READERS or ((graded or Path(env).is_dir()) and ":" not in env))
    ):
        return False
    if not graded:
        raise InputError(f"{env} is taken for prompts, which need a reward. Pass --reward file.py:function.")
    if chosen.get("data") and lasting_name(chosen["data"]) != lasting_name(env):
        raise InputError(f"{env} holds the rows already. Leave out --data, or give it as --test-data.")
    return True


def _with_functions(options: O, prompts: bool) -> tuple[O, Grader | None, list[Callable[..., Any]]]:
    """The options then hold names that find the functions again."""
    if options.tool and not prompts:
        raise InputError("--tool is for a file of prompts. An environment lists its own in `tools`.")
    if prompts and isinstance(options, TrainOptions) and not options.reward:
        raise InputError("--solved gives the verdict and no reward. Pass --reward too, which may be the same function.")
    rewards, tools = ([find_function(each, key) for each in getattr(options, key)] for key in ("reward", "tool"))
    name, solved = find_function(options.solved, "solved") if options.solved else (None, None)
    names = {"reward": [name for name, _ in rewards], "tool": [name for name, _ in tools], "solved": name}
    grader = Grader.of((function for _, function in rewards), solved) if rewards or solved else None
    return options.model_copy(update=names), grader, [function for _, function in tools]


def _with_rows(options: O, prompts: bool) -> tuple[O, Rows | None]:
    if not (options.data or options.test_data):
        if options.columns:
            raise InputError("--columns names the columns of rows. Give those with --data.")
        return options, None
    validates = isinstance(options, TrainOptions) and (options.eval_every > 0 or options.split == "validation")
    rows = read_task_rows(options, prompts, validates)
    options = options.model_copy(
        update={key: lasting_name(name) for key in ("data", "test_data") if (name := getattr(options, key))}
    )
    for model in filter(None, (getattr(options, key, None) for key in ("model", "policy", "against"))):
        rows = _unseen(rows, options, model)
    count = len(rows.require(options.split))
    if isinstance(options, TrainOptions):
        rows.require("train")
        rows.require("validation" if validates else "test")
    elif isinstance(options, EvalOptions) and options.split == "test" and not options.test_data:
        log.warning("Testing on %d held-out rows. To test on a whole file, give it as --test-data.", count)
    key = "eval_episodes" if isinstance(options, TrainOptions) else "episodes"
    count = min(getattr(options, key), count) if key in options.model_fields_set else count
    return options.model_copy(update={key: count} if hasattr(options, key) else {}), rows


def _unseen(rows: Rows, options: Options, model: str) -> Rows:
    """Without the held-out rows that the model's run was trained on."""
    from drillyard.runs.folder import run_behind  # slow to import

    if options.split == "train" or not ((run := run_behind(model)) and (taught := run.taught())):
        return rows
    if (
        not options.test_data
        and run.config().get("data") == options.data
        and taught.isdisjoint(row.key for row in rows)
    ):
        raise InputError(
            f"{run.path} was trained on this data, in rows that no longer look the same, so none is safe to test on. "
            "Give it the same rows and --columns, or give other rows as --test-data."
        )
    kept = rows.unseen_by(taught)
    if seen := len(rows.splits[options.split]) - len(kept.splits[options.split]):
        if not kept.splits[options.split]:
            raise InputError(f"{run.path} was trained on every row that this would test. Give others as --test-data.")
        log.warning("Left out of the test: %d rows that %s was trained on.", seen, run.path)
    return kept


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
