"""`drillyard eval`: how well a policy does."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.options import EvalOptions
from drillyard.report.terminal import Terminal
from drillyard.runs.folder import Run, model_source, require_free
from drillyard.verdict.evaluation import Figures, outage, summarize
from drillyard.workflows.players import with_players
from drillyard.workflows.rehearsal import rehearse
from drillyard.workflows.setup import EnvLike, PolicyLike, find_policy, prepare


def evaluate(env: EnvLike | None = None, policy: PolicyLike | None = None, **given: Any) -> Figures:
    """Play held-out tasks, and return the share solved with its interval. The keywords are the flags of `eval`."""
    setting, options = prepare(EvalOptions, env, given | {"policy": None if callable(policy) else policy})
    if not (policy := policy or options.policy):
        raise InputError("Name the policy to evaluate with --policy: expert, random, a run folder or a model.")
    out = Path(os.path.expanduser(options.out)) if options.out else None
    if out and not _is_unfinished(out):
        require_free(out)
    if options.data and options.policy:
        _require_unseen(options, Path(os.path.expanduser(options.policy)))
    if setting.rows or setting.arena.grader:
        rehearse(setting, options)
    player, model = find_policy(policy, setting.arena.recipe, options)
    arena, run = with_players(setting, options, model).arena, None
    if out:
        named = model_source(options.policy) if model and options.policy else options.policy
        settings = {"env": arena.recipe.name} | dict(options) | {"out": None, "policy": named}
        run = Run(out) if _is_unfinished(out) else Run.create(out, "eval", settings)
    tasks = setting.tasks(options.episodes, options.split, options.seed, options.task)
    with run.writing() if run else nullcontext():
        if run:
            run.save_config(settings)
        try:
            with Terminal() as terminal:
                episodes = arena.play(tasks, player, str(options.seed), terminal.evaluating("evaluating", len(tasks)))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Stopped. Continue with: drillyard resume {out}" if out else "") from None
        if error := outage(episodes):
            raise error
        figures = summarize(episodes, setting.knows_success)
        if run:
            run.store().drop_after(-1)
            run.store().add("eval", 0, episodes)
            run.save_report(figures)
    return figures


def resume_evaluation(run: Run, env: EnvLike | None, **given: Any) -> Figures:
    """Play it again from the start. A served model's replies so far come from the cache."""
    if not _is_unfinished(run.path):
        raise InputError(f"{run.path} holds a finished evaluation, so there is nothing to resume.")
    return evaluate(env, config=run.path / "config.toml", out=run.path, **given)


def _require_unseen(options: EvalOptions, policy: Path) -> None:
    trained = Run(policy).config() if (policy / "run.json").is_file() and Run(policy).verb == "train" else {}
    same = trained.get("data") == options.data and options.split == "test" and not options.test_data
    if same and ("test_data" in trained or trained["held_out"] < options.held_out):
        own = f"--test-data {trained['test_data']}" if "test_data" in trained else f"--held-out {trained['held_out']}"
        raise InputError(f"{policy} was trained on some of the rows that this would test. Pass {own}, as it did.")


def _is_unfinished(path: Path) -> bool:
    """Such a folder holds nothing but its settings, so any evaluation may take it over."""
    return (path / "run.json").exists() and Run(path).verb == "eval" and not (path / "report.json").exists()
