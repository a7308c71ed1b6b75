"""From conversations to the token ids that `sft` trains on, parted into training, validation and test rows."""

from array import array
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, get_args

from drillyard.data.conversations import Conversation, Corpus, is_target
from drillyard.data.partition import hold_out, quotas
from drillyard.errors import InputError, TooLong
from drillyard.learners.samples import samples_of
from drillyard.model.chat import Chat
from drillyard.model.scoring import Sample
from drillyard.options import SftOptions
from drillyard.records import Episode, Split, plain_draw

ALL = "all"  # the name in reports of rows that have no agent


@dataclass(frozen=True, slots=True)
class Example:
    """One row. It has several pieces where a template rewrites earlier turns, or plain text is longer than a row."""

    agent: str | None
    prompt: str  # a digest
    key: str
    place: str
    pieces: tuple[tuple[array[int], array[int]], ...]  # ids, and the positions of the targets

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.pieces)

    @property
    def targets(self) -> int:
        return sum(len(positions) for _, positions in self.pieces)

    def samples(self) -> list[Sample]:
        return [Sample(tuple(ids), tuple(at), tuple(plain_draw(ids[index]) for index in at)) for ids, at in self.pieces]

    def recast(self, old: int, new: int) -> Example:
        """With another agent's token."""
        pieces = ((array("i", (new if id == old else id for id in ids)), at) for ids, at in self.pieces)
        return replace(self, pieces=tuple(pieces))


class Examples:
    """All of a run's rows. Every row that was read is in one of `splits`, or is counted in `dropped`."""

    def __init__(self, corpus: Corpus, chat: Chat, options: SftOptions, taught: Set[str] = frozenset()) -> None:
        """`taught` are the keys of the rows that the model has been trained on."""
        self._corpus, self._chat, self._cut = corpus, chat, list[Conversation]()
        given: dict[Split, list[Example]] = {split: [] for split in get_args(Split)}
        # A conversation that goes on from another has that one's prompt, or its first turns would be on both sides.
        whole = {row.prompts()[-1] for row in corpus.rows}
        for row in corpus.rows:
            if example := self._render(row, next(prompt for prompt in row.prompts() if prompt in whole)):
                given[row.split].append(example)
            else:
                corpus.drop("too long", row.agent, row.place)
        corpus.rows = []
        train, validation, test = given.values()
        tested = {row.agent for row in test}
        test += [row for row in validation if row.agent not in tested]
        validation = [row for row in validation if row.agent in tested]
        if not options.eval_every:
            validation = self._without(validation, validation, "validation is off")
        validation = self._without(validation, test, "its prompt is held out")
        train = self._without(train, test + validation, "its prompt is held out")
        trained = {row.agent for row in train}
        if not trained:
            raise InputError(f"No row is left to train on. {self._why_empty(options)}")
        for held in test + validation:
            if held.agent not in trained:
                raise InputError(f"{held.place}: the agent '{held.agent}' has no row to train on. Add some.")

        train, more = hold_out(train, test, options.held_out, options.eval_rows, f"test/{options.seed}")
        test += more
        test = self._without(test, [row for row in test if row.key in taught], "an earlier run trained on it")
        if options.eval_every:
            share = options.held_out or SftOptions.model_fields["held_out"].default
            train, more = hold_out(train, validation, share, options.eval_rows, f"validation/{options.seed}")
            if not (validation := validation + more):
                raise InputError("There are too few distinct prompts to validate on. Add rows, or drop --eval-every.")
        self.splits: dict[Split, list[Example]] = {"train": train, "validation": validation, "test": test}
        self.quotas = quotas(train, options.balance, options.max_per_agent)

    def statistics(self) -> dict[str, Any]:
        rows = {split: Counter(row.agent for row in rows) for split, rows in self.splits.items()}
        lost = Counter(agent for places in self._corpus.dropped.values() for agent, _ in places)
        agents: dict[str, dict[str, Any]] = {}
        trained: dict[str | None, list[Example]] = {agent: [] for agent in sorted({*rows["train"], *lost}, key=str)}
        for row in self.splits["train"]:
            trained[row.agent].append(row)
        for agent, own in trained.items():
            agents[agent or ALL] = {split: counts[agent] for split, counts in rows.items()} | {
                "dropped": lost[agent],
                "per_epoch": self.quotas.get(agent, 0),
                "tokens": sum(row.tokens for row in own),
                "targets": sum(row.targets for row in own),
                "longest": max((len(ids) for row in own for ids, _ in row.pieces), default=0),
            }
        return {
            "files": self._corpus.files,
            "rows": sum(file["rows"] for file in self._corpus.files.values()),
            "agents": agents,
            "dropped": {why: {"rows": len(rows), "first": rows[0][1]} for why, rows in self._corpus.dropped.items()},
            "cut": {"rows": len(self._cut), "first": self._cut[0].place} if self._cut else None,
            "ignored_columns": list(self._corpus.ignored),
        }

    def shown(self) -> str:
        """The first training row as the model reads it, with its targets between ⟦ and ⟧."""
        return "\n\n".join(self._marked(ids, set(at)) for ids, at in self.splits["train"][0].pieces[:3])

    def _marked(self, ids: Sequence[int], targets: set[int]) -> str:
        runs = groupby(range(len(ids)), targets.__contains__)
        texts = ((target, self._chat.decode([ids[index] for index in run])) for target, run in runs)
        return "".join(f"⟦{text}⟧" if target else text for target, text in texts)

    def _render(self, row: Conversation, prompt: str) -> Example | None:
        chat = self._chat.playing(row.agent)
        try:
            pieces = chat.document(row.text) if row.text else self._turns(row, chat)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error
        if row.text and len(pieces) > 1:
            self._cut.append(row)
        packed = tuple((array("i", ids), array("i", positions)) for ids, positions in pieces)
        return Example(row.agent, prompt, row.key(), row.place, packed) if packed else None

    def _turns(self, row: Conversation, chat: Chat) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        """A long conversation keeps the turns that fit, from its start."""
        episode = Episode.of(row.messages, row.tools)
        wanted = [is_target(message) for message in row.messages[1:] if message["role"] == "assistant"]
        turns = []
        with suppress(TooLong):
            for turn, target in zip(chat.transcribed(episode, whole=True), wanted, strict=True):
                turns += [turn] * target
        if 0 < len(turns) < sum(wanted):
            self._cut.append(row)
        return [(sample.ids, sample.positions) for sample in samples_of(replace(episode, turns=tuple(turns)))]

    def _without(self, rows: list[Example], others: list[Example], reason: str) -> list[Example]:
        prompts = {row.prompt for row in others}
        for row in rows:
            if row.prompt in prompts:
                self._corpus.drop(reason, row.agent, row.place)
        return [row for row in rows if row.prompt not in prompts]

    def _why_empty(self, options: SftOptions) -> str:
        if not (dropped := self._corpus.dropped):
            return "Every file is named as a test or a validation file. Add one to train on."
        reasons = "; ".join(f"{len(rows)} for '{why}', first {rows[0][1]}" for why, rows in dropped.items())
        return f"Dropped: {reasons}." + f" Raise --max-length from {options.max_length}." * ("too long" in dropped)
