"""Whether a model gives on a forest the logits that it gives on a plain row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drillyard.errors import summary
from drillyard.machine import upload
from drillyard.model.cache import Cache
from drillyard.model.chat import Chat
from drillyard.model.forest import Forest


class Probe:
    """Make it while the model still has its own attention. `hidden` and `logits` are the network's."""

    def __init__(
        self, model: Any, chat: Chat, hidden: Callable[..., Tensor], logits: Callable[[Tensor], Tensor]
    ) -> None:
        self._hidden, self._logits = hidden, logits
        self._stem = stem = chat.encode("The server is down, so")
        self._rows = [stem + chat.encode(text) for text in (" we read its log.", " nobody can work today.")]
        self._plain = (
            model(input_ids=upload(self._rows[-1:], model.device), use_cache=False).logits[0, len(stem) :].float()
        )
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.08
        self.cache = Cache(256)

    def agrees(self) -> bool:
        forest, plain = Forest(), self._plain
        self._hidden(forest, [forest.grow(self._stem)], self.cache)
        logits = self._logits(self._hidden(forest, list(map(forest.grow, self._rows)), self.cache)[-len(plain) :])
        return bool(((logits - plain).std(1) <= self._tolerance * plain.std(1)).all())

    def fault(self) -> str:
        """Empty where it agrees."""
        try:
            return "" if self.agrees() else "its logits differ"
        except (RuntimeError, TypeError) as error:
            return summary(error)
