"""`drillyard.load`: a trained model to talk to."""

import os
import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.options import ChatOptions
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Message, Sampling, checked_chat
from drillyard.runs.folder import model_source
from drillyard.runs.manner import Manner
from drillyard.workflows.models import open_model
from drillyard.workflows.settings import settle


class Speaker:
    """It keeps no conversation, and threads may share it."""

    def __init__(self, policy: Policy, manner: Manner, seed: int) -> None:
        self.manner, self._policy = manner, policy
        self._rng, self._lock = random.Random(seed), threading.Lock()

    def reply(self, messages: str | Sequence[Message], pattern: str | None = None) -> Message:
        """The assistant's next message. `truncated` is there where the length limit cut it.

        A system message, or a `pattern`, takes the place of training's.
        """
        chat, manner = checked_chat(messages), self.manner
        try:
            episode = Episode.of(chat, manner.tools)
        except ValueError as error:
            raise InputError(f"A message has a tool call that cannot be read: {error}.") from None
        episode = replace(episode, system="" if chat[0]["role"] == "system" else manner.system)
        with self._lock:
            (reply,) = self._policy([View(episode, pattern or manner.pattern, self._rng, str)])
        return reply.action.message(len(episode.turns)) | ({"truncated": True} if reply.truncated else {})


def load(run: str | os.PathLike[str], **given: Any) -> Speaker:
    """Load a run, or any other model. The keywords are the flags of `chat`."""
    options, manner = settle(ChatOptions, given), Manner.read(Path(model_source(os.fspath(run))))
    manner = manner if options.system is None else replace(manner, system=options.system)
    manner = manner if options.pattern else replace(manner, pattern=None)
    longest = max(
        options.max_new_tokens, 0 if "max_new_tokens" in options.model_fields_set else manner.max_new_tokens or 0
    )
    policy = open_model(run, options).policy(Sampling(longest, options.temperature, options.top_p))
    return Speaker(policy, manner, options.seed)
