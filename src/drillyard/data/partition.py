"""Which rows are held out, and the order in which the rest are trained on."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from typing import Protocol


class Keyed(Protocol):
    @property
    def agent(self) -> str | None: ...

    @property
    def prompt(self) -> str: ...


def key_of(text: str) -> str:
    """By which a run remembers what it was trained on, whichever verb made it."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def plain(text: str) -> str:
    """Without case and spacing."""
    return " ".join(text.casefold().split())


def hold_out[R: Keyed](
    rows: Sequence[R], given: Sequence[R], share: float, most: int, seed: str
) -> tuple[list[R], list[R]]:
    """The rows that stay, and about `share` of those of each agent that has none among the `given` held-out rows.

    Rows with one prompt stay together, so none is on both sides. Every agent keeps a row to train on.
    """
    groups: dict[str, list[R]] = {}
    for row in rows:
        groups.setdefault(row.prompt, []).append(row)
    left, covered = Counter(row.agent for row in rows), {row.agent for row in given}
    wanted = Counter({agent: min(max(round(share * n), 1), most) for agent, n in left.items() if agent not in covered})
    held, total = set(), wanted.total()

    def rank(prompt: str) -> tuple[int, bytes]:
        """By hash, so that the order of the rows does not matter. A prompt with more rows than are wanted is last."""
        excess = max(len(groups[prompt]) - total, 0)
        return excess, hashlib.sha256(f"{seed}/{prompt}".encode()).digest()

    for prompt in sorted(groups, key=rank) if share else ():
        counts = Counter(row.agent for row in groups[prompt])
        if any(wanted[agent] > 0 for agent in counts) and all(n < left[agent] for agent, n in counts.items()):
            held.add(prompt)
            left.subtract(counts)
            wanted.subtract(counts)
    return [row for row in rows if row.prompt not in held], [row for row in rows if row.prompt in held]


def quotas(rows: Sequence[Keyed], balance: bool, most: int | None) -> dict[str | None, int]:
    """Each agent's rows in an epoch."""
    counts = Counter(row.agent for row in rows)
    sizes = dict.fromkeys(counts, max(counts.values())) if balance else counts
    return {agent: min(size, most or size) for agent, size in sizes.items()}


def epoch_order[R: Keyed](rows: Sequence[R], sizes: dict[str | None, int], seed: int, epoch: int) -> list[R]:
    """An agent's rows come round in turn from epoch to epoch, so a cap wastes none and a repeat favours none."""
    by_agent: dict[str | None, list[R]] = {}
    for row in rows:
        by_agent.setdefault(row.agent, []).append(row)
    order = []
    for agent, own in by_agent.items():
        random.Random(f"{seed}/{agent}").shuffle(own)
        order += [own[index % len(own)] for index in range(epoch * sizes[agent], (epoch + 1) * sizes[agent])]
    random.Random(f"{seed}/epoch/{epoch}").shuffle(order)
    return order
