"""`drillyard check`: is this environment sound, and hard to cheat?"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from drillyard.errors import InputError
from drillyard.options import CheckOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Reply, Task
from drillyard.verdict import soundness
from drillyard.verdict.evaluation import Figures, grouped, outage
from drillyard.verdict.lazy import strategies
from drillyard.verdict.soundness import Finding
from drillyard.workflows.players import with_players
from drillyard.workflows.rehearsal import rehearse, with_ids
from drillyard.workflows.setup import EnvLike, PolicyLike, Setting, find_policy, prepare

COLUMNS = 8  # of a row, that are tried as the answer
GROUP = 8  # episodes of a task, in the search for a signal


def check(env: EnvLike | None = None, policy: PolicyLike | None = None, **given: Any) -> Figures:
    """Returns `ok`, and the `checks` with each one's name, status and message. The keywords are the flags."""
    setting, options = prepare(CheckOptions, env, given)
    findings: list[Finding] = []
    try:
        findings.extend(_without_model(setting, options))
    except InputError as error:
        findings = [Finding("contract", "fail", str(error))]
    if (policy := policy or options.policy) and findings[0].status != "fail":
        player, model = find_policy(policy, setting.arena.recipe, options)
        first = replace(setting, levels=setting.levels[:1])  # where the curriculum starts
        tasks = [task for task in first.tasks(options.tasks, "train", options.seed) for _ in range(GROUP)]
        episodes = _play(with_players(setting, options, model), tasks, player, scripts=not model)
        groups = grouped(episodes, lambda episode: episode.task.key)
        findings.append(soundness.signal(list(groups.values()), setting.knows_success))
    return {"ok": all(each.status != "fail" for each in findings), "checks": [each._asdict() for each in findings]}


def _without_model(setting: Setting, options: CheckOptions) -> Iterator[Finding]:
    """Players answer at random, unless they are functions."""
    players = {name: choice if callable(choice) else "random" for name, choice in options.player.items()}
    rehearse(setting, options)
    setting = with_players(setting, options.model_copy(update={"player": players}), None)
    recipe, knows, count = setting.arena.recipe, setting.knows_success, max(options.tasks, 3 * len(setting.levels))
    tasks = setting.tasks(count, "train", options.seed)
    tries = [task for task in tasks for _ in range(1 if recipe.has_expert else GROUP)]  # luck must find a solution
    chance = _play(setting, tries, scripted.at_random)
    expert = _play(setting, tasks, scripted.expert) if recipe.has_expert else []
    plays = {
        name: _play(setting, tasks, lazy) for name, lazy in strategies([*chance, *expert]).items() if name != "random"
    }
    yield Finding("contract", "pass", "Every call keeps to the contract.")

    again = _play(setting, tasks, scripted.expert) if expert else []
    yield soundness.repeats([*chance, *expert], [*_play(setting, tries, scripted.at_random), *again])
    steady = scripted.expert if expert else _steady
    train = expert + _play(setting, setting.tasks(2 * count, "train", f"{options.seed}/more"), steady)
    yield soundness.splits_differ(train, _play(setting, setting.tasks(count, "test", options.seed), steady))
    if expert:
        yield soundness.expert_solves(train, knows, setting.arena.rules.expert_success)
    yield from soundness.malformed_costs([episode for own in plays.values() for episode in own], chance)
    for finding in soundness.laziness(plays | {"random": chance}, expert or _from_rows(setting, tasks), knows):
        if finding.status == "fail" and recipe.has_score and "random" in players.values():
            yield Finding("lazy", "warn", f"The judge answered at random, so this may not hold. {finding.message}")
            break
        yield finding


def _from_rows(setting: Setting, tasks: Sequence[Task]) -> list[Episode]:
    """Episodes that were solved by replying with a column of the row, which show what solving earns."""

    def quoting(column: str) -> Policy:
        return lambda views: [Reply(str((view.episode.task.row or {}).get(column, ""))) for view in views]

    columns = list(tasks[0].row or ())[:COLUMNS] if setting.knows_success else []
    return [episode for column in columns for episode in _play(setting, tasks, quoting(column)) if episode.solved]


def _play(setting: Setting, tasks: Sequence[Task], policy: Policy, scripts: bool = True) -> list[Episode]:
    if error := outage(episodes := setting.arena.play(tasks, with_ids(policy) if scripts else policy, "check")):
        raise error
    return episodes


def _steady(views: Sequence[View]) -> list[Reply]:
    """At random, but the same for the same conversation."""
    return scripted.at_random([replace(view, rng=random.Random(repr(view.episode.messages()))) for view in views])
