"""The other models that an environment can `ask`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from drillyard.errors import InputError
from drillyard.options import Options, ReplyOptions
from drillyard.policies import scripted
from drillyard.policies.base import Policy
from drillyard.workflows.setup import Setting

if TYPE_CHECKING:
    from drillyard.model.network import Network


def with_players(setting: Setting, options: Options, network: "Network | None") -> Setting:
    """`network` is the model that plays the environment, where one does."""
    if not options.player:
        return setting
    players = {name: _player(name, choice, options, network) for name, choice in options.player.items()}
    return replace(setting, arena=replace(setting.arena, players=players))


def _player(name: str, choice: object, options: Options, network: "Network | None") -> Callable[[], Policy]:
    """Each wave of episodes gets a policy with an empty cache, since what is cached changes the rounding."""
    if callable(choice):
        return partial(scripted.from_function, choice)
    if choice == "random":
        return lambda: scripted.at_random
    if not isinstance(choice, str | os.PathLike) or choice in ("", "expert"):
        raise InputError(f"The player '{name}' must be base, self, random, a run folder or a model, as in {name}=base.")
    if choice in ("base", "self") and not network:
        raise InputError(f"The player '{choice}' uses the weights of the policy, which has none. Name a model instead.")

    # These take seconds to import.
    from drillyard.model.loading import load_player
    from drillyard.model.sampler import Sampler, Sampling
    from drillyard.policies.local import BasePolicy, LocalPolicy
    from drillyard.runs.folder import model_source

    sampling = Sampling(options.player_max_new_tokens, options.player_temperature, options.player_top_p)
    if network and choice == "base":
        return partial(BasePolicy, network.base(), sampling)
    if not (network and choice == "self"):
        shared = {key: getattr(options, key) for key in ReplyOptions.model_fields if key != "agent"}
        network = load_player(model_source(os.fspath(choice)), ReplyOptions(**shared), suggested=name)
    return lambda: LocalPolicy(Sampler(network), sampling)
