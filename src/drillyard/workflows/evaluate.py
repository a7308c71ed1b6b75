"""`drillyard eval`: how well a policy does."""

import os
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.options import EvalOptions
from drillyard.report.terminal import Terminal
from drillyard.rollout.tasks import draw_tasks
from drillyard.runs.folder import Run, require_free
from drillyard.verdict.evaluation import Figures, outage, summarize
from drillyard.workflows.players import with_players
from drillyard.workflows.setup import EnvLike, PolicyLike, find_policy, network_of, prepare


def evaluate(env: EnvLike | None = None, policy: PolicyLike | None = None, **given: Any) -> Figures:
    """Play held-out tasks, and return the share solved with its interval. The keywords are the flags of `eval`."""
    setting, options = prepare(EvalOptions, env, given | {"policy": None if callable(policy) else policy})
    if not (policy := policy or options.policy):
        raise InputError("Name the policy to evaluate with --policy: expert, random, a run folder or a model.")
    arena, out = setting.arena, Path(os.path.expanduser(options.out)) if options.out else None
    if out:
        require_free(out)
    player = find_policy(policy, arena.recipe, options)
    arena = with_players(setting, options, network_of(player)).arena
    tasks = draw_tasks(options.episodes, options.split, setting.levels, options.seed, options.task)
    with Terminal() as terminal:
        episodes = arena.play(tasks, player, str(options.seed), terminal.evaluating("evaluating", len(tasks)))
    if error := outage(episodes):
        raise error
    figures = summarize(episodes, setting.knows_success)
    if out:
        run = Run.create(out, "eval", {"env": arena.recipe.name} | dict(options) | {"out": None})
        run.store().add("eval", 0, episodes)
        run.save_report(figures)
    return figures
