"""Training that leaves the model as it is, and fills a memory."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from drillyard import team
from drillyard.learners.credit import centred
from drillyard.learners.memory import Memory
from drillyard.machine import Stopwatch, find_device
from drillyard.options import TrainOptions
from drillyard.policies.base import Policy
from drillyard.records import Episode, Group, Sampling
from drillyard.runs.checkpoints import Checkpoint
from drillyard.runs.files import write_text
from drillyard.runs.folder import MEMORY
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.models import open_model


class MemoryLearner:
    def __init__(self, options: TrainOptions, knows_success: bool) -> None:
        self.options, self.knows_success = options, knows_success
        self.model, self.watch = open_model(options.model, options), Stopwatch(find_device("cpu"))
        self.start: dict[str, Any] = {}
        # A character for each token of the context leaves most of it to the task.
        self.memory = Memory(self.model.memory.entries if self.model.memory else [], options.recall, options.context)

    def settings(self) -> dict[str, Any]:
        return dict(self.options)

    def describe(self) -> str:
        return f"with a memory of {self.options.capacity:,} episodes, of which it is shown {self.options.recall}"

    def restore(self, ledger: Ledger, checkpoint: Checkpoint | None) -> None:
        self.ledger = ledger
        if checkpoint:
            self.memory = replace(self.memory, entries=checkpoint.state["memory"])

    def explorer(self) -> Policy:
        return self._policy(Sampling(self.options.max_new_tokens, self._temperature(), self.options.top_p), True)

    def greedy(self, pattern: bool) -> Policy:
        return self._policy(Sampling(self.options.max_new_tokens), pattern)

    def rest(self) -> None:
        """Each policy has a cache of its own, which goes with it."""

    def imitate(self, episodes: Sequence[Episode]) -> Figures:
        self.memory = self.memory.after(episodes, self.options.capacity)
        return {"remembered": len(self.memory.entries)}

    def reinforce(self, groups: Sequence[Group]) -> Figures:
        """Where the environment cannot tell success, an episode is kept if it beat the step's mean reward."""
        episodes = [episode for group in groups for episode in group]
        pairs = zip(episodes, centred([episode.reward for episode in episodes]), strict=True)
        good = [episode for episode, lead in pairs if (episode.solved if self.knows_success else lead > 0)]
        return self.imitate(good) | {"temperature": self._temperature()}

    def validate(self, measure: Callable[[], tuple[float, Figures]]) -> Figures:
        return measure()[1]

    def save(self, state: Figures) -> None:
        self.ledger.save(None, {}, state | {"memory": self.memory.entries})

    def finish(self, folder: Path) -> None:
        agent = self.model.network.chat.agent if self.model.network else None
        saved = {"model": self.model.source, "agent": agent, "memory": asdict(self.memory)}
        if team.leads():
            write_text(folder / MEMORY, json.dumps(saved, indent=1) + "\n")

    def _policy(self, sampling: Sampling, pattern: bool) -> Policy:
        return self.memory.helping(self.model.bare(sampling, pattern))

    def _temperature(self) -> float:
        """That of the step's first episode, for all of them."""
        options = self.options
        played = (self.ledger.step - (options.warm_start or 0)) * options.episodes_per_step
        lowest = min(options.min_temperature, options.temperature)
        return max(options.temperature * options.temperature_decay**played, lowest)
