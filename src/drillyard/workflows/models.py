"""From a model's name to what plays it: local weights, a server, or either with a run's memory."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from drillyard.errors import InputError
from drillyard.options import ReplyOptions
from drillyard.policies.base import Policy
from drillyard.records import Sampling, is_served
lazy from drillyard.learners.memory import Memory
lazy from drillyard.model.loading import load_player
lazy from drillyard.model.network import Network
lazy from drillyard.model.sampler import Sampler
lazy from drillyard.policies.local import LocalPolicy
lazy from drillyard.policies.served import Served
lazy from drillyard.runs.folder import MEMORY, model_source
lazy from drillyard.runs.manner import Manner

type _Network = Network | None  # a dataclass imports what its annotations name directly
type _Memory = Memory | None


@dataclass(frozen=True)
class Model:
    bare: Callable[[Sampling, bool], Policy]  # without the memory, and with an empty cache
    source: str
    network: _Network = None
    memory: _Memory = None

    def policy(self, sampling: Sampling, pattern: bool = True) -> Policy:
        policy = self.bare(sampling, pattern)
        return self.memory.helping(policy) if self.memory else policy


def open_model(name: str | os.PathLike[str], options: ReplyOptions, suggested: str | None = None) -> Model:
    """Nothing of it trains. It plays the `suggested` agent if it has that one, and the options name none."""
    source = model_source(os.fspath(name))
    if is_served(source):
        return Model(Served(source, options).policy, source)
    options = options.model_copy(update={"thinking": options.thinking or Manner.read(Path(source)).thinking})
    if (file := Path(source, MEMORY)).is_file():
        try:
            saved = json.loads(file.read_bytes())
            base, agent, memory = saved["model"], saved["agent"], Memory(**saved["memory"])
        except ValueError, KeyError, TypeError:
            raise InputError(f"{file} is damaged. Write it again with `drillyard resume {name}`.") from None
        return replace(open_model(base, options, agent), memory=memory)

    plain = ReplyOptions(**{key: getattr(options, key) for key in ReplyOptions.model_fields})
    return local_model(load_player(source, plain, suggested), source)


def local_model(network: Network, source: str) -> Model:
    return Model(lambda sampling, pattern: LocalPolicy(Sampler(network), sampling, pattern), source, network)
