"""The user's own rows and functions, from the options that name them."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from drillyard.data.files import READERS
from drillyard.data.rows import Rows, read_task_rows
from drillyard.data.sources import lasting_name
from drillyard.envs.loading import BUILT_IN, find_function
from drillyard.errors import InputError
from drillyard.options import EvalOptions, Options, TrainOptions
from drillyard.rollout.rewards import Grader
lazy from drillyard.runs.folder import run_behind

log = logging.getLogger(__name__)


def holds_prompts(env: str, chosen: Mapping[str, Any]) -> bool:
    """A data file does, and so does a folder or a Hub data set that comes with a function to grade it."""
    graded = chosen.get("reward") or chosen.get("solved")
    if (
        env in BUILT_IN
        or "://" in env
        or not (Path(env).suffix.lower() in READERS or ((graded or Path(env).is_dir()) and ":" not in env))
    ):
        return False
    if Path(env, "run.json").is_file():
        raise InputError(f"{env} is a run, and no environment. Use its model with --policy, --model, chat or export.")
    if not graded:
        raise InputError(f"{env} is taken for prompts, which need a reward. Pass --reward file.py:function.")
    if chosen.get("data") and lasting_name(chosen["data"]) != lasting_name(env):
        raise InputError(f"{env} holds the rows already. Leave out --data, or give it as --test-data.")
    return True


def with_functions[O: Options](options: O, prompts: bool) -> tuple[O, Grader | None, list[Callable[..., Any]]]:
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


def rows_of[O: Options](options: O, prompts: bool) -> tuple[O, Rows | None]:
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
        log.warning("%d rows are held out. To test on a whole file, give it as --test-data.", count)
    key = "eval_episodes" if isinstance(options, TrainOptions) else "episodes"
    count = min(getattr(options, key), count) if key in options.model_fields_set else count
    return options.model_copy(update={key: count} if hasattr(options, key) else {}), rows


def _unseen(rows: Rows, options: Options, model: str) -> Rows:
    """Without the held-out rows that the model's run was trained on."""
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
