"""`drillyard.load`: a trained model to talk to."""

import os
import random
import threading
from collections.abc import Sequence
from typing import Any

from drillyard.options import ChatOptions
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Message, Sampling, checked_chat
from drillyard.workflows.models import open_model
from drillyard.workflows.settings import settle


class Speaker:
    """It keeps no conversation, and threads may share it."""

    def __init__(self, policy: Policy, options: ChatOptions) -> None:
        self._policy, self._system = policy, options.system
        self._rng, self._lock = random.Random(options.seed), threading.Lock()

    def reply(self, messages: str | Sequence[Message]) -> Message:
        """The assistant's next message. `truncated` is there where the length limit cut it."""
        chat = checked_chat(messages)
        if self._system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self._system})
        with self._lock:
            (reply,) = self._policy([View(Episode.of(chat), None, self._rng, str)])
        return reply.action.message(len(chat)) | ({"truncated": True} if reply.truncated else {})


def load(run: str | os.PathLike[str], **given: Any) -> Speaker:
    """Load a run, or any other model. The keywords are the flags of `chat`."""
    options = settle(ChatOptions, given)
    sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p)
    return Speaker(open_model(run, options).policy(sampling), options)
