"""Action patterns as sets of allowed tokens, through llguidance. A set is a bit mask with one bit to a token."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import dropwhile

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from drillyard.errors import InputError
from drillyard.machine import upload
from drillyard.model.chat import Chat

SHORT = 64  # tokens of a reply
MARK = 12  # the most tokens that spell the end of reasoning


class Patterns:
    """Says which tokens may follow a partial reply. Episodes repeat each other, so the answers are remembered."""

    def __init__(self, chat: Chat, vocabulary: int) -> None:
        self.chat, self._vocabulary = chat, vocabulary
        self._matcher = lru_cache(64)(self._compile)
        self.allowed = lru_cache(4096)(self._allowed)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return llguidance.hf.from_tokenizer(self.chat.tokenizer, self._vocabulary, self.chat.terminator)

    def _compile(self, pattern: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_regex(pattern), log_level=0)

    def _allowed(self, pattern: str, reply: tuple[int, ...]) -> tuple[bytes, int | None]:
        """The allowed set, and its member where it has only one."""
        matcher = self._matcher(pattern)
        matcher.reset()
        matcher.consume_tokens(list(reply))
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            lines = matcher.get_error().splitlines()
            reason = next((line for line in lines if line.startswith("error")), lines[0])
            raise InputError(
                f"The action pattern {pattern!r} cannot guide sampling ({reason}). "
                "Write it without look-around or back-references."
            )
        bits = int.from_bytes(mask, "little")
        return mask, bits.bit_length() - 1 if bits.bit_count() == 1 else None


class Guide:
    """Holds one reply to a pattern. Reasoning before the action is free, and so is a tool call in its place."""

    def __init__(self, patterns: Patterns, pattern: str, tools: bool, room: int) -> None:
        """`room` is the length limit. A short one is meant for the action alone, unless reasoning was asked for."""
        self._patterns, self._pattern, self._chat = patterns, pattern, patterns.chat
        dialect = self._chat.dialect
        self._call = self._chat.encode(dialect.call_opener)[0] if tools else None
        may_reason = dialect.may_reason and (room > SHORT or dialect.asked_to_reason)
        self._think = self._chat.encode(dialect.marks[0])[0] if may_reason else None
        self._start = None if dialect.reasons_first else 0  # where the action begins, once that is known

    def allowed(self, reply: Sequence[int]) -> tuple[bytes | None, int | None]:
        """The same as `Patterns.allowed`, or None for every token. Call it for each longer reply in turn."""
        if len(reply) == 1 and reply[0] == self._think:
            self._start = None
        if self._start is None:
            if self._chat.dialect.marks[1] not in self._chat.decode(reply[-MARK:]):
                return None, None
            self._start, self._pattern = len(reply), rf"\n{{0,2}}(?:{self._pattern})"
        action = tuple(reply[self._start :])
        exits = [self._think] * (not reply)
        if self._call is not None:
            said = list(dropwhile(lambda token: self._chat.decode([token]).isspace(), action))
            if said[:1] == [self._call]:
                return None, None
            exits += [self._call] * (not said)
        mask, forced = self._patterns.allowed(self._pattern, action)
        if not (extra := sum({1 << token for token in exits if token is not None})):
            return mask, forced
        return (int.from_bytes(mask, "little") | extra).to_bytes(len(mask), "little"), None


def pack(members: Tensor) -> bytes:
    """The set of the true entries of a boolean row [vocabulary]."""
    return np.packbits(members.cpu().numpy(), bitorder="little").tobytes()


def restrict(logits: Tensor, sets: Sequence[bytes | None]) -> Tensor:
    """Logits [rows, vocabulary] with minus infinity outside each row's set."""
    if not any(sets):
        return logits
    return logits + torch.stack([_penalty(bits, logits.shape[1], logits.device) for bits in sets])


@lru_cache(128)
def _penalty(bits: bytes | None, size: int, device: torch.device) -> Tensor:
    """Adding it is several times as fast as choosing by a mask, and its gradient is free."""
    members = (
        np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little") if bits else np.ones(size, int)
    )
    return upload(np.array([-np.inf, 0], np.float32).take(members), device)
