"""Policies that need no model."""

import random
import string
import sys
from collections.abc import Callable, Sequence

from rstr.xeger import Xeger

from drillyard.errors import InputError, blame
from drillyard.policies.base import Policy, View
from drillyard.records import Message, Reply


def expert(views: Sequence[View]) -> list[Reply]:
    return [Reply.of(view.expert()) for view in views]


def at_random(views: Sequence[View]) -> list[Reply]:
    """Any text that fits the action pattern, or a few letters where there is none."""
    return [Reply(_random_text(view.pattern, view.rng)) for view in views]


def _random_text(pattern: str | None, rng: random.Random) -> str:
    return Xeger(rng).xeger(pattern) if pattern else "".join(rng.choices(string.ascii_lowercase, k=8))


def person(views: Sequence[View]) -> list[Reply]:
    """Reads standard input."""
    replies = []
    for _ in views:
        print("> ", end="", file=sys.stderr, flush=True)
        try:
            replies.append(Reply(input()))
        except EOFError:
            raise InputError("The input ended before the episode did. Give more actions, or a --policy.") from None
    return replies


def from_function(function: Callable[[list[Message]], str]) -> Policy:
    """A policy from a function that takes the chat so far and returns the action."""

    def policy(views: Sequence[View]) -> list[Reply]:
        with blame("The policy"):
            actions = [function(view.episode.messages()) for view in views]
        if not all(isinstance(action, str) for action in actions):
            raise InputError("The policy must return its action as a string.")
        return list(map(Reply.of, actions))

    return policy
