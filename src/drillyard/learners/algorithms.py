"""An algorithm is a credit rule, a few choices in the objective, and defaults for its options."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Literal

from drillyard.envs.loading import find_function
from drillyard.errors import InputError, blame, unknown
from drillyard.learners import credit
from drillyard.learners.credit import Credits, Rule
from drillyard.records import Group


@dataclass(frozen=True)
class Algorithm:
    rule: Rule | None  # None takes advantages from a value head
    scaled: bool = False  # by the spread of the step's advantages
    # What a token's loss is divided by: the update's tokens; its episodes; those times the length limit; or those
    # times the length of the token's own episode.
    divisor: Literal["tokens", "episodes", "limit", "length"] = "tokens"
    episode_ratio: bool = False  # clip one ratio for the whole episode
    refills: bool = False  # play other tasks in place of groups whose rewards are equal
    imitates: bool = False  # train only on episodes that have credit
    remembers: bool = False  # keep solved episodes to show, and change no weight
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_critic(self) -> bool:
        return not (self.rule or self.remembers)

    def credits(self, groups: Sequence[Group]) -> Credits:
        assert self.rule
        with blame("The credit rule"):
            credits = [_by_turn(self.rule(group), group) if group else [] for group in groups]
        return credit.scaled(credits) if self.scaled else credits


ALGORITHMS = {
    "grpo": Algorithm(credit.group_mean, scaled=True),
    "ppo": Algorithm(None, defaults={"epochs": 2, "minibatches": 2, "kl": 0.02, "entropy": 0.01, "discount": 0.9}),
    "rloo": Algorithm(credit.leave_one_out, divisor="episodes"),
    "dr_grpo": Algorithm(credit.group_mean, divisor="limit"),
    "dapo": Algorithm(credit.standardised, refills=True, defaults={"minibatches": 2, "clip_high": 0.28}),
    "gspo": Algorithm(credit.standardised, divisor="length", episode_ratio=True, defaults={"minibatches": 2}),
    "gigpo": Algorithm(credit.by_state, scaled=True, defaults={"discount": 0.95}),
    "rejection": Algorithm(credit.solved, imitates=True),
    "memory": Algorithm(None, remembers=True, defaults={"algorithm": "memory", "group_size": 1, "steps": 25}),
}


def find_algorithm(choice: str | Rule, discount: float = 1.0) -> tuple[str, Algorithm]:
    """The full name and the algorithm of a built-in name, `file.py:function`, `package.module:function` or a rule."""
    if callable(choice) or ":" in str(choice):
        name, rule = find_function(choice, "algorithm")
        return name, Algorithm(rule)
    if (name := str(choice).lower().replace("-", "_")) not in ALGORITHMS:
        raise InputError(f"{unknown('algorithm', str(choice), ALGORITHMS)} Your own credit rule is file.py:function.")
    if name == "gigpo":
        return name, replace(ALGORITHMS[name], rule=partial(credit.by_state, discount=discount))
    return name, ALGORITHMS[name]


def _by_turn(values: Any, group: Group) -> list[list[float]]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, list | tuple) and len(values) == len(group):
        pairs = zip(values, group, strict=True)
        credits = [own if isinstance(own, list | tuple) else [own] * len(episode.turns) for own, episode in pairs]
        whole = all(len(own) == len(episode.turns) for own, episode in zip(credits, group, strict=True))
        if whole and all(isinstance(value, Real) and math.isfinite(value) for own in credits for value in own):
            return [[float(value) for value in own] for own in credits]
    raise InputError(
        f"The credit rule gave {str(values)[:80]} for {len(group)} episodes. "
        "Return a list with a finite number for each episode, or with a list of one for each of its turns."
    )
