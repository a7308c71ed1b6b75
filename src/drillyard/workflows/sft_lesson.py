"""Supervised fine-tuning of a language model on examples."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from drillyard.data.partition import epoch_order
from drillyard.learners.examples import ALL, Example, Examples
from drillyard.learners.imitation import imitate_samples
from drillyard.model.network import Network
from drillyard.model.scoring import measure
from drillyard.options import SftOptions
from drillyard.verdict.likelihood import Mark, summarize

LEAST_STEPS, MOST_EPOCHS = 40, 10  # where neither steps nor epochs are given
MARKED_AT_ONCE = 256  # rows


def steps_of(examples: Examples, options: SftOptions) -> tuple[int, int]:
    """The steps in an epoch, and in all."""
    epoch = math.ceil(sum(examples.quotas.values()) / (options.batch_size * options.accumulation))
    return epoch, options.steps or epoch * (options.epochs or min(math.ceil(LEAST_STEPS / epoch), MOST_EPOCHS))


class SftLesson:
    """A step's rows and dropout follow from the seed and its number, so there is no position to keep."""

    def __init__(self, network: Network, examples: Examples, options: SftOptions) -> None:
        self._network, self._examples, self._options = network, examples, options
        self._order = lru_cache(1)(lambda n: epoch_order(examples.splits["train"], examples.quotas, options.seed, n))
        self.watch, self.validates = network.watch, bool(examples.splits["validation"])
        self.weights, self.assign = network.weights, network.assign

    def backward(self, step: int) -> dict[str, Any]:
        options = self._options
        epoch, index = divmod(step, steps_of(self._examples, options)[0])
        size = options.batch_size * options.accumulation  # the memory budget parts them, with the same gradient
        rows = self._order(epoch)[index * size : (index + 1) * size]
        with self._network.dropout(options.lora_dropout, random.Random(f"{options.seed}/{step}").getrandbits(63)):
            learned = imitate_samples(self._network, [sample for row in rows for sample in row.samples()])
        sizes = {"rows": len(rows), "tokens": sum(row.tokens for row in rows), "targets": learned["tokens"]}
        return {"epoch": epoch + 1, "loss": learned["loss"]} | sizes

    def updated(self, applied: bool) -> None:
        self._network.changed()

    def validate(self) -> dict[str, Any]:
        return summarize(self.marks(self._examples.splits["validation"]))

    def position(self) -> Mapping[str, Tensor]:
        return {}

    def seek(self, position: Mapping[str, Tensor]) -> None:
        return None

    def marks(self, rows: Sequence[Example]) -> list[Mark]:
        marks = []
        for part in (rows[start : start + MARKED_AT_ONCE] for start in range(0, len(rows), MARKED_AT_ONCE)):
            scores = measure(self._network, [sample for row in part for sample in row.samples()], 1.0)
            for row, span in zip(part, pairwise(accumulate((row.targets for row in part), initial=0)), strict=True):
                loss, right = (
                    values[slice(*span)].sum(dtype=torch.float64).item()
                    for values in (-scores.logprob, scores.likeliest)
                )
                marks.append(Mark(row.agent or ALL, row.prompt, row.targets, loss, int(right)))
        return marks

    def swapped(self, rows: Sequence[Example]) -> list[Example]:
        """Each row with the token of the next agent. Empty where there is only one."""
        agents = sorted(filter(None, self._examples.quotas))
        if len(agents) < 2:
            return []
        chat = self._network.chat
        ids = [chat.tokenizer.convert_tokens_to_ids(chat.agents[agent]) for agent in agents]
        swaps = dict(zip(agents, pairwise(ids + ids[:1]), strict=True))
        return [row.recast(*swaps[row.agent or ""]) for row in rows]
