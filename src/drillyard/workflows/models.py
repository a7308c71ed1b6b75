"""From a model's name to what plays it: local weights, a server, or either with a run's memory."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from drillyard.errors import InputError
from drillyard.options import ReplyOptions
from drillyard.policies.base import Policy
from drillyard.records import Sampling, is_served

if TYPE_CHECKING:
    from drillyard.learners.memory import Memory
    from drillyard.model.network import Network


@dataclass(frozen=True)
class Model:
    bare: Callable[[Sampling, bool], Policy]  # without the memory, and with an empty cache
    source: str
    network: "Network | None" = None
    memory: "Memory | None" = None

    def policy(self, sampling: Sampling, pattern: bool = True) -> Policy:
        policy = self.bare(sampling, pattern)
        return self.memory.helping(policy) if self.memory else policy


def open_model(name: str | os.PathLike[str], options: ReplyOptions, suggested: str | None = None) -> Model:
    """Nothing of it trains. It plays the `suggested` agent if it has that one, and the options name none."""
    # The imports take up to seconds, and scripted policies do without them.
    from drillyard.runs.folder import MEMORY, model_source
    from drillyard.runs.manner import Manner

    source = model_source(os.fspath(name))
    if is_served(source):
        from drillyard.policies.served import Served

        return Model(Served(source, options).policy, source)
    options = options.model_copy(update={"thinking": options.thinking or Manner.read(Path(source)).thinking})
    if (file := Path(source, MEMORY)).is_file():
        from drillyard.learners.memory import Memory

        try:
            saved = json.loads(file.read_bytes())
            base, agent, memory = saved["model"], saved["agent"], Memory(**saved["memory"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged. Write it again with `drillyard resume {name}`.") from None
        return replace(open_model(base, options, agent), memory=memory)

    from drillyard.model.loading import load_player

    plain = ReplyOptions(**{key: getattr(options, key) for key in ReplyOptions.model_fields})
    return local_model(load_player(source, plain, suggested), source)


def local_model(network: "Network", source: str) -> Model:
    from drillyard.model.sampler import Sampler
    from drillyard.policies.local import LocalPolicy

    return Model(lambda sampling, pattern: LocalPolicy(Sampler(network), sampling, pattern), source, network)
