"""How a model was prompted in training. It is kept beside the weights, so that they are used in the same way."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from drillyard.errors import InputError
from drillyard.records import Message, Thinking
from drillyard.runs.files import write_text
from drillyard.runs.folder import Run
from drillyard.runs.store import Store

MANNER = "manner.json"


@dataclass(frozen=True)
class Manner:
    """Only what all of training had in common. A system prompt that differed from task to task is not here."""

    system: str = ""
    tools: Sequence[Message] = ()
    pattern: str | None = None
    thinking: Thinking = None
    max_new_tokens: int | None = None

    @classmethod
    def of(cls, run: Run, store: Store) -> Self:
        """From the first step and the last, which between them have every level that was trained on."""
        config, lines = run.config(), run.metrics()
        stored = (episode for line in lines[:1] + lines[-1:] for episode in store.get(line["phase"], line["step"]))
        episodes = [episode for episode in stored if episode.outcome != "unavailable"]
        openings = [episode.messages()[:1] for episode in episodes]
        systems = [own[0]["content"] if own and own[0]["role"] == "system" else "" for own in openings]
        shortest = min(systems, key=len, default="")  # others may have the reminder after it
        system = shortest if all(f"{own}\n".startswith(f"{shortest}\n") for own in systems) else ""
        pattern = common((turn.pattern for episode in episodes for turn in episode.turns), None)
        tools = common((episode.tools for episode in episodes), ())
        return cls(system, tools, pattern, config.get("thinking"), config["max_new_tokens"])

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls(**json.loads((folder / MANNER).read_bytes())) if (folder / MANNER).is_file() else cls()
        except ValueError, TypeError:
            raise InputError(
                f"{folder / MANNER} is damaged. Remove it, or write it again with `drillyard resume`."
            ) from None

    def write(self, folder: Path) -> None:
        write_text(folder / MANNER, json.dumps(asdict(self), indent=2) + "\n")


def common[T](values: Iterable[T], otherwise: T) -> T:
    first = next(values := iter(values), otherwise)
    return first if all(value == first for value in values) else otherwise
