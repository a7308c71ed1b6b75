"""`drillyard eval`: how well a policy does."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.options import EvalOptions
from drillyard.policies.base import Policy
from drillyard.records import Episode
from drillyard.runs.folder import Run, model_source, require_free
from drillyard.verdict.comparison import best_of, difference
from drillyard.verdict.evaluation import Figures, gain, outage, summarize
from drillyard.views.terminal import Terminal
from drillyard.workflows.players import with_players
from drillyard.workflows.rehearsal import rehearse
from drillyard.workflows.setup import EnvLike, PolicyLike, Setting, find_policy, prepare

PHASES = {"policy": "eval", "against": "against"}  # in the store


def evaluate(
    env: EnvLike | None = None, policy: PolicyLike | None = None, against: PolicyLike | None = None, **given: Any
) -> Figures:
    """Play held-out tasks, and return the share solved with its interval. The keywords are the flags of `eval`."""
    chosen = {"policy": policy, "against": against}
    setting, options = prepare(EvalOptions, env, given | {key: who for key, who in chosen.items() if not callable(who)})
    sides = {key: side for key, who in chosen.items() if (side := who or getattr(options, key))}
    if "policy" not in sides:
        raise InputError("Name the policy to evaluate with --policy: expert, random, a run folder or a model.")
    options = _settle(options, setting)
    out = Path(os.path.expanduser(options.out)) if options.out else None
    if out and not _is_unfinished(out):
        require_free(out)
    if setting.rows or setting.arena.grader:
        rehearse(setting, options)
    found = {key: find_policy(side, setting.arena.recipe, options) for key, side in sides.items()}
    # Both sides meet the same players, so `self` and `base` are those of the one that is compared against.
    setting = with_players(setting, options, next((model for _, model in reversed(found.values()) if model), None))
    policies = {PHASES[key]: player for key, (player, _) in found.items()}
    if not out:
        return _figures(_play(setting, policies, options), setting, options)

    names = {key: model_source(name) for key, (_, model) in found.items() if model and (name := getattr(options, key))}
    settings = {"env": setting.arena.recipe.name} | dict(options) | {"out": None} | names
    run = Run(out) if _is_unfinished(out) else Run.create(out, "eval", settings)
    with run.writing():
        run.save_config(settings)
        try:
            plays = _play(setting, policies, options)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Stopped. Continue with: drillyard resume {out}") from None
        (store := run.store()).drop_after(-1)
        for phase, episodes in plays.items():
            store.add(phase, 0, episodes)
        run.save_report(figures := _figures(plays, setting, options))
    return figures


def _settle(options: EvalOptions, setting: Setting) -> EvalOptions:
    if options.pass_at == 1:
        return options
    if not setting.knows_success:
        raise InputError("--pass-at counts solved tasks, and nothing here says what is solved. Leave it out.")
    if "temperature" in options.model_fields_set and not options.temperature:
        raise InputError("At temperature 0 every try is the same. Raise --temperature, or leave out --pass-at.")
    return options.model_copy(update={"temperature": options.temperature or 1.0})


def _play(setting: Setting, policies: Mapping[str, Policy], options: EvalOptions) -> dict[str, list[Episode]]:
    tasks = setting.tasks(options.episodes, options.split, options.seed, options.task)
    tasks, plays = [task for task in tasks for _ in range(options.pass_at)], {}
    with Terminal() as terminal:
        for phase, policy in policies.items():
            plays[phase] = setting.arena.play(tasks, policy, str(options.seed), terminal.evaluating(phase, len(tasks)))
            if error := outage(plays[phase]):
                raise error
    return plays


def _figures(plays: Mapping[str, list[Episode]], setting: Setting, options: EvalOptions) -> Figures:
    def pass_at(best: Figures) -> Figures:
        return {"pass_at": {"k": options.pass_at, "success": best["success"], "interval": best["interval"]}}

    def figures(episodes: list[Episode]) -> Figures:
        whole = summarize(episodes, setting.knows_success)
        return whole | pass_at(summarize(best_of(episodes), True)) if options.pass_at > 1 else whole

    if "against" not in plays:
        return figures(plays["eval"])
    change = difference(plays["eval"], plays["against"], setting.knows_success)
    if options.pass_at > 1:
        change |= pass_at(gain(best_of(plays["against"]), best_of(plays["eval"]), True))
    return figures(plays["eval"]) | {"against": figures(plays["against"]), "difference": change}


def resume_evaluation(run: Run, env: EnvLike | None, **given: Any) -> Figures:
    """Play it again from the start. A served model's replies so far come from the cache."""
    if not _is_unfinished(run.path):
        raise InputError(f"{run.path} holds a finished evaluation, so there is nothing to resume.")
    return evaluate(env, config=run.path / "config.toml", out=run.path, **given)


def _is_unfinished(path: Path) -> bool:
    """Such a folder holds nothing but its settings, so any evaluation may take it over."""
    return (path / "run.json").exists() and Run(path).verb == "eval" and not (path / "report.json").exists()
