"""The plain arena protocol for `code`: one episode at a time, which every client shares."""

import math
import threading
import time
from typing import Any

from drillyard.envs.code.env import Code
from drillyard.errors import InputError
from drillyard.records import Task
from drillyard.server.messages import Refusal


class PlainArena:
    def __init__(self, env: Code, idle_timeout: float) -> None:
        self._env, self._idle_timeout, self._lock = env, idle_timeout, threading.Lock()
        self._deadline = -math.inf  # when the episode under way lapses

    def reset(self, task: Task) -> dict[str, Any]:
        """Clients read the fields at the top, or under `observation`."""
        with self._lock:
            self._deadline = -math.inf
            try:
                observation = self._observation(self._env.reset(task))
            except InputError as error:
                raise Refusal("VALIDATION_ERROR", str(error)) from None
            self._deadline = time.monotonic() + self._idle_timeout
        return observation | {"observation": observation, "reward": None, "done": False}

    def step(self, action: str) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() > self._deadline:
                raise Refusal("SESSION_ERROR", "No episode is under way. POST /reset first.")
            self._deadline = -math.inf
            step = self._env.step(action)
            observation = self._observation(str(step.observation))
            if not (done := step.done or len(observation["previous_attempts"]) == self._env.max_turns):
                self._deadline = time.monotonic() + self._idle_timeout
        assert isinstance(step.reward, dict)
        info = {"solved": step.solved, "rewards": step.reward}
        return {"observation": observation, "reward": sum(step.reward.values()), "done": done, "info": info}

    def _observation(self, text: str) -> dict[str, Any]:
        return self._env.fields() | {"text": text, "system": self._env.system}
