"""`drillyard train`: check everything that can be checked quickly, then hand over to the trainer."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

from drillyard import team
from drillyard.errors import InputError, TooLong, unknown
from drillyard.learners.algorithms import ALGORITHMS, Algorithm, find_algorithm
from drillyard.options import TrainOptions
from drillyard.records import Episode, Row
from drillyard.runs import config
from drillyard.runs.folder import Run, free_place, model_source, weights_source
from drillyard.runs.manner import Manner
from drillyard.runs.store import lasting_url
from drillyard.verdict.alerts import KINDS
from drillyard.verdict.evaluation import Figures, played
from drillyard.workflows.players import with_players
from drillyard.workflows.push import require_login
from drillyard.workflows.rehearsal import rehearse
from drillyard.workflows.settings import check_step, shared_options
from drillyard.workflows.setup import EnvLike, Setting, prepare
lazy from drillyard.model.chat import Chat
lazy from drillyard.workflows.learner import Learner
lazy from drillyard.workflows.recall import MemoryLearner
lazy from drillyard.workflows.trainer import Trainer
lazy from drillyard.workflows.weights import WeightLearner

WARM_START = 10  # steps, where the environment has an expert and no default of its own


@team.joined()
def train(env: EnvLike | None = None, **given: Any) -> Figures:
    """Train a model on an environment, and return the run's report. The keywords are the flags of `train`."""
    setting, options, algorithm = _prepare(env, given)
    recipe = setting.arena.recipe
    out = team.led(partial(free_place, options.out, recipe.name))
    options = _settle(options, setting, algorithm)
    if options.push:
        team.led(partial(require_login, options.push))
    rehearsal = rehearse(setting, options, expert=bool(options.warm_start))

    learner = _learner(setting, options, algorithm)
    setting = with_players(setting, options, learner.model)
    if options.player:  # which may speak first
        rehearsal = setting.arena.play([episode.task for episode in rehearsal], None, "")
    for episode in played(rehearsal):
        if network := learner.model.network:
            _require_fit(network.chat, episode, options)
    more = {"notice": setting.arena.rules.notice} | ({"data": setting.rows.fingerprint} if setting.rows else {})
    run = team.led(lambda: Run.create(out, "train", {"env": recipe.name} | learner.settings(), more))
    rows = setting.rows.splits["train"] if setting.rows else ()
    team.led(lambda: run.save_taught((row.key for row in rows), options.model))
    with run.writing():
        return Trainer(run, setting, options, algorithm, learner).train()


def resume_training(folder: Run, env: EnvLike | None, given: dict[str, Any]) -> Figures:
    _require_unchanged(team.led(folder.config).get("env_options", {}), given["env_options"] or {})
    setting, options, found = _prepare(env, given | {"config": folder.path / "config.toml"})
    if setting.rows and setting.rows.fingerprint != folder.about.get("data"):
        raise InputError(
            "The rows have changed since the run began. Restore them, or start a new run with --model RUN."
        )
    if (then := folder.about.get("notice")) not in (None, now := setting.arena.rules.notice):
        raise InputError(
            "The environment differs from where the run began, so its evaluations would not compare. Resume it "
            f"there, or start anew with --model RUN. Then: {then or 'no notice.'} Now: {now or 'no notice.'}"
        )

    learner = _learner(setting, options, found)
    trainer = Trainer(folder, with_players(setting, options, learner.model), options, found, learner)
    team.led(lambda: folder.save_config({"env": setting.arena.recipe.name} | learner.settings()))
    return trainer.train()


def _learner(setting: Setting, options: TrainOptions, algorithm: Algorithm) -> Learner:
    if algorithm.remembers:
        return MemoryLearner(options, setting.knows_success)

    return WeightLearner(options, algorithm)


def _prepare(env: EnvLike | None, given: dict[str, Any]) -> tuple[Setting, TrainOptions, Algorithm]:
    rule = given.get("algorithm") if callable(given.get("algorithm")) else None
    setting, options = prepare(TrainOptions, env, given | ({"algorithm": find_algorithm(rule)[0]} if rule else {}))
    team.require_same("options", shared_options(options))
    team.require_same("rows", setting.rows and setting.rows.fingerprint)
    name, algorithm = find_algorithm(rule or options.algorithm, options.discount)
    if options.group_size < 2 and name in ALGORITHMS and algorithm.rule and not algorithm.imitates:
        raise InputError(f"{name} compares the episodes of a task, so --group-size must be 2 or more.")
    if algorithm.imitates and not setting.knows_success:
        raise InputError(
            f"{name} imitates solved episodes, and this environment cannot tell. Choose another algorithm."
        )
    return setting, options.model_copy(update={"algorithm": name}), algorithm


def _require_unchanged(saved: dict[str, Any], given: dict[str, Any]) -> None:
    """The verdict pairs `before` with `after`, which must be plays of one environment."""
    for key, value in given.items():
        if key not in saved or not (saved[key] == value or any(config.withheld(saved[key], key))):
            raise InputError(f"'{key}' cannot change within a run. Start a new one from it, with --model RUN.")


def _settle(options: TrainOptions, setting: Setting, algorithm: Algorithm) -> TrainOptions:
    """Replace what depends on the place or the environment, so that the saved config repeats the run."""
    recipe, warm_start, steps = setting.arena.recipe, options.warm_start, options.steps
    if warm_start is None:
        warm_start = WARM_START if recipe.has_expert else 0
    if warm_start and not recipe.has_expert:
        raise InputError(f"A warm start imitates an expert, and {recipe.cls.__name__} has none. Pass --warm-start 0.")
    if options.episodes:
        steps = math.ceil(options.episodes / options.episodes_per_step)
    check_step(options, validates=options.eval_every > 0)
    if options.eval_every and not options.eval_episodes:
        raise InputError("--eval-every plays --eval-episodes validation tasks, which is 0. Raise it.")
    if max(options.transcripts, default=0) > (total := steps * options.episodes_per_step):
        raise InputError(f"--transcripts asks for episode {max(options.transcripts)}, and the run has {total}.")
    if algorithm.remembers and (options.patience or options.push):
        raise InputError("--patience and --push are for weights, and memory changes none. Leave them out.")
    if options.promote_on == "success" and not all(0 <= share <= 1 for share in options.promote_at):
        raise InputError("--promote-at is a share solved, from 0 to 1. For a mean reward, pass --promote-on reward.")
    if options.split == "train":
        raise InputError("The verdict needs tasks that training never sees. Pass --split test or validation.")
    if setting.rows and options.eval_every and options.split == "validation":
        raise InputError("--eval-every chooses weights by the validation rows, so the verdict needs --split test.")
    for kind in set(options.stop_on) - set(kinds := [*KINDS, "any"]):
        raise unknown("alert", kind, kinds)
    if options.min_new_tokens > options.max_new_tokens:
        raise InputError("--min-new-tokens is above --max-new-tokens. Lower it.")
    places: dict[str, Any] = {
        "model": (model_source if algorithm.remembers else weights_source)(options.model),
        "store": options.store and team.led(partial(lasting_url, options.store)),
        "out": None,
        "thinking": options.thinking or Manner.read(Path(model_source(options.model))).thinking,
    }
    named = {
        name: os.fspath(choice) for name, choice in options.player.items() if isinstance(choice, str | os.PathLike)
    }
    models = {name: model_source(choice) for name, choice in named.items() if choice not in ("base", "self", "random")}
    places |= {"player": options.player | models}
    return options.model_copy(update=places | {"warm_start": warm_start, "steps": steps, "episodes": None})


def _require_fit(chat: Chat, opened: Episode, options: TrainOptions) -> None:
    try:
        chat.prompt(opened, options.max_new_tokens)
    except TooLong as error:
        raise TooLong(f"{row.place}: {error}") if isinstance(row := opened.task.row, Row) else error from None
