"""Dry episodes, which meet a broken environment, row or reward function before a model is loaded."""

from collections.abc import Sequence
from dataclasses import replace

from drillyard.errors import InputError, Unavailable
from drillyard.options import Options
from drillyard.policies import scripted
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Reply, plain_draw
from drillyard.rollout.tasks import draw_tasks
from drillyard.workflows.setup import Setting

GROUP = 3  # episodes of the first task, so that a function that returns one value, or two, is caught


def rehearse(setting: Setting, options: Options, expert: bool = False) -> list[Episode]:
    """Nothing of these episodes is kept. One ends where it first asks a player, since players need their models."""
    shapes = setting.rows.shapes() if setting.rows else []
    tasks = draw_tasks(max(len(setting.levels), len(shapes)), "train", setting.levels, "rehearsal")
    tasks = [replace(task, row=shapes[index % len(shapes)]) for index, task in enumerate(tasks)] if shapes else tasks
    arena = replace(setting.arena, players=dict.fromkeys(options.player, lambda: _absent))
    if arena.grader:
        arena.grader.require_columns(setting.rows or [{}])
    try:
        episodes = arena.play(tasks, None, "")
        if expert:
            replace(arena, grader=None).play(tasks, scripted.expert, "")
        unbound = set(arena.recipe.cls.asks or ()) - set(options.player)
        if shapes or arena.grader or arena.recipe.has_score or unbound:
            arena.play([*tasks[:1] * (GROUP - 1), *tasks], with_ids(scripted.at_random), "")
    except InputError as error:
        if not shapes and "'NoneType' object" in str(error) and ".reset raised" in str(error):
            raise InputError(f"{error}. If it reads task.row, give the rows with --data.") from error
        raise
    return episodes


def with_ids(policy: Policy) -> Policy:
    """Its bytes stand in for a reply's token ids, for reward functions that count them."""
    return lambda views: [
        replace(reply, draws=tuple(map(plain_draw, reply.text.encode(errors="replace") + b"\0")))
        for reply in policy(views)
    ]


def _absent(views: Sequence[View]) -> list[Reply]:
    raise Unavailable("It is not loaded yet.")
