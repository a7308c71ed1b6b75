"""`drillyard episodes`: what is in a run's store, as figures, as transcripts or as rows for `sft`."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from drillyard.errors import InputError, unknown
from drillyard.options import EpisodesOptions
from drillyard.records import Entry, Episode, Message
from drillyard.runs.files import replacing
from drillyard.runs.folder import Run
from drillyard.runs.store import Store
from drillyard.verdict.evaluation import Figures, grouped
from drillyard.views.transcript import transcript
from drillyard.workflows.settings import settle


def episodes(run: str | os.PathLike[str], **given: Any) -> Figures:
    """Figures of the episodes that match, with the first few in full. The keywords are the flags of `episodes`."""
    options, folder = settle(EpisodesOptions, given), Run.named(run)
    if not (store := folder.stored(options.store)):
        raise InputError(f"{run} has no episodes here. They come from train and eval; a store elsewhere needs --store.")
    entries = _matching(store.entries(), options)
    result = _figures(entries) | {
        f"{key}s": {str(value): _figures(part) for value, part in grouped(entries, attrgetter(key)).items() if value}
        for key in ("phase", "level", "kind")
    }
    if options.export:
        result |= _export(store, entries, options, Path(os.path.expanduser(options.export)))
    shown = entries[: options.show if options.show is not None else 0 if options.export else len(options.number) or 3]
    return result | {
        "shown": [
            entry._asdict()
            | {"messages": episode.messages(), "rewards": episode.rewards, "transcript": transcript(episode)}
            for entry, episode in zip(shown, store.read(shown), strict=True)
        ]
    }


def _matching(entries: list[Entry], options: EpisodesOptions) -> list[Entry]:
    """A number with no phase is that of a reward step's episode, as in alerts."""
    wanted = {key: getattr(options, key) for key in ("phase", "split", "level", "kind", "outcome", "step", "number")}
    if options.number and not options.phase and any(entry.phase == "reward" for entry in entries):
        wanted["phase"] = ["reward"]
    for key in ("phase", "kind"):
        known = {getattr(entry, key) for entry in entries} - {None}
        for name in set(wanted[key]) - known:
            raise unknown(key, name, sorted(known))
    chosen = {key: set(values) for key, values in wanted.items() if values}
    return [entry for entry in entries if all(getattr(entry, key) in values for key, values in chosen.items())]


def _figures(entries: Sequence[Entry]) -> Figures:
    rewards = [entry.reward for entry in entries if entry.reward is not None]
    outcomes = dict(Counter(entry.outcome for entry in entries))
    return {"episodes": len(entries), "outcomes": outcomes, "reward": fmean(rewards) if rewards else None}


def _export(store: Store, entries: Sequence[Entry], options: EpisodesOptions, path: Path) -> Figures:
    """Held-out tasks go only on request, since a model that is taught them can no longer be tested on them."""
    if path.exists() or path.suffix.lower() != ".jsonl":
        raise InputError(f"--export needs a new file whose name ends in .jsonl, which {path} is not.")
    whole = [entry for entry in entries if entry.outcome != "unavailable"]
    kept = [entry for entry in whole if options.split or entry.split == "train"]
    if whole and not kept:
        raise InputError(
            "These are all held-out tasks, and training on them would spoil later verdicts. "
            f"Play others with `eval --split train --out DIR`, or pass --split {whole[0].split}."
        )
    if not kept:
        raise InputError("No episode matches, so there is nothing to export. Loosen the filters.")
    path.parent.mkdir(parents=True, exist_ok=True)
    counts = Counter(held_out=len(whole) - len(kept), untaught=0)
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for episode in store.read(kept):
            file.write(json.dumps(_row(episode)) + "\n")
            counts["untaught"] += all(turn.malformed or turn.reply.truncated for turn in episode.turns)
    return {"exported": {"file": str(path), **counts} | _figures(kept)}


def _row(episode: Episode) -> Figures:
    """A malformed or a cut reply stays as context, and is not taught."""
    turns, messages = iter(episode.turns), list[Message]()
    opening = len(replace(episode, turns=()).messages())
    for index, message in enumerate(episode.messages()):
        if message["role"] == "assistant":
            turn = next(turns, None) if index >= opening else None
            message = message if turn and not (turn.malformed or turn.reply.truncated) else message | {"weight": 0}
        messages.append(message)
    while messages[-1]["role"] != "assistant":
        messages.pop()
    return {"messages": messages} | ({"tools": episode.tools} if episode.tools else {})
