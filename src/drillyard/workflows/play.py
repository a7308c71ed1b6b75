"""`drillyard play`: one episode on screen."""

import sys
from typing import Any

from drillyard.errors import Unavailable
from drillyard.options import PlayOptions
from drillyard.policies.scripted import person
from drillyard.records import Episode
from drillyard.views.transcript import Narrator, ending
from drillyard.workflows.players import with_players
from drillyard.workflows.setup import EnvLike, PolicyLike, find_policy, prepare


def play(env: EnvLike | None = None, policy: PolicyLike | None = None, **given: Any) -> Episode:
    """Show one episode on standard error, and return it. With no policy, you play."""
    setting, options = prepare(PlayOptions, env, given)
    policy = policy or options.policy
    player, model = (person, None) if policy is None else find_policy(policy, setting.arena.recipe, options)
    setting = with_players(setting, options, model)
    tasks = setting.tasks(1, options.split, options.seed, options.task)
    (episode,) = setting.arena.play(tasks, player, str(options.seed), Narrator(echo=policy is not None))
    if episode.fault is not None:
        raise Unavailable(f"The environment is unavailable: {episode.fault}")
    print(ending(episode), file=sys.stderr)
    return episode
