"""The other models that an environment can `ask`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from drillyard.errors import InputError
from drillyard.options import Options
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.records import Sampling
from drillyard.workflows.models import Model, open_model
from drillyard.workflows.setup import Setting
lazy from drillyard.policies.local import BorrowedPolicy
lazy from drillyard.workflows.ledger import Weights


def with_players(setting: Setting, options: Options, model: Model | None, start: Weights | None = None) -> Setting:
    """`model` is the one that plays the environment, where one does. With `start`, `self` has those weights."""
    if not options.player:
        return setting
    players = {name: _player(name, choice, options, model, start) for name, choice in options.player.items()}
    return replace(setting, arena=replace(setting.arena, players=players))


def _player(
    name: str, choice: object, options: Options, model: Model | None, start: Weights | None
) -> Callable[[], Policy]:
    """Each wave of episodes gets a policy with an empty cache, since what is cached changes the rounding."""
    if callable(choice):
        return partial(scripted.from_function, choice)
    if choice == "random":
        return lambda: scripted.at_random
    if not isinstance(choice, str | os.PathLike) or choice in ("", "expert"):
        raise InputError(f"The player '{name}' must be base, self, random, a run folder or a model, as in {name}=base.")
    sampling = Sampling(options.player_max_new_tokens, options.player_temperature, options.player_top_p)
    if choice not in ("base", "self"):
        return partial(open_model(choice, options.model_copy(update={"agent": None}), name).policy, sampling)
    if not model:
        raise InputError(f"The player '{choice}' uses the weights of the policy, which has none. Name a model instead.")
    if (network := model.network) and (choice == "base" or start):
        if choice == "base":
            return partial(BorrowedPolicy, network.base(), sampling, network.without_adapter)
        return partial(BorrowedPolicy, network, sampling, partial(network.using, start or {}))
    return partial(model.bare, sampling, True)
