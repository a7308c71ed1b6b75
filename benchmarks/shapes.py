"""The workloads' sizes, and the environment that has exactly those token counts."""

import os
import random
import time
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import drillyard

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
RANK, RATE = 16, 1e-5
FIRST, LATER = 13, 10  # tokens that the chat template adds to the prompt, and to each observation


@dataclass(frozen=True)
class Shape:
    """Lengths are in tokens. `shared` is the part of the prompt that all tasks have in common."""

    tasks: int
    group: int
    prompt: int
    shared: int
    answer: int
    turns: int = 1
    observation: int = 40
    model: str = MODEL

    def varied(self, seed):
        """Seed 0 leaves it alone. Any other moves each length by up to a tenth."""
        rng, names = random.Random(seed), ("prompt", "shared", "answer", "observation")
        return replace(self, **{name: round(getattr(self, name) * rng.uniform(0.9, 1.1)) for name in names if seed})

    def opening(self, seed):
        """A task's system prompt and first observation."""
        system = max(self.shared - 8, 1)
        return words(self.model, "system", system), words(self.model, seed, self.prompt - system - FIRST)

    def conversation(self, seed):
        roles = ("system", "user")
        return [{"role": role, "content": text} for role, text in zip(roles, self.opening(seed), strict=True)]

    def observed(self):
        return words(self.model, random.random(), self.observation - LATER)

    def distinct(self):
        """How many tokens differ in what precedes them, and how many of those are followed by an answer's token."""
        episodes = self.tasks * self.group
        own = self.turns * self.answer + (self.turns - 1) * self.observation
        return self.shared + self.tasks * (
            self.prompt - self.shared
        ) + episodes * own, episodes * self.turns * self.answer


@cache
def vocabulary(model):
    """Words of one token each."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model).get_vocab()
    plain = (token for token, id in tokens.items() if id < 5000 and token[0] == "Ġ" and token[1:].isascii())
    return sorted(token[1:] for token in plain if token[1:].isalpha())


def words(model, seed, count):
    return " ".join(random.Random(seed).choices(vocabulary(model), k=count))


def lottery(shape):
    """An environment of this shape, with random rewards. Its `moments` are the times of its calls."""

    class Lottery(drillyard.Env):
        max_turns, knows_success, turns = shape.turns, False, 0
        moments: ClassVar = []

        def reset(self, task):
            self.system, prompt = shape.opening(task.seed)
            self.moments.append(time.perf_counter())
            return prompt

        def step(self, action):
            self.moments.append(time.perf_counter())
            self.turns += 1
            done = self.turns == shape.turns
            return drillyard.Step("" if done else shape.observed(), random.random() * done, done=done)

    return Lottery


GROUP, TURNS = Shape(4, 8, 250, 140, 24), Shape(4, 8, 200, 140, 12, turns=6)
Group = lottery(GROUP)
