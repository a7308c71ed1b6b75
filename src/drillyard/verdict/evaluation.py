"""From played episodes to the figures of a report."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from drillyard.errors import DrillyardError
from drillyard.records import Entry, Episode
from drillyard.verdict.intervals import paired_mean, paired_success, wilson

Figures = dict[str, Any]
MOSTLY = 0.75
ENDS = 50  # episodes at either end of training


def summarize(episodes: Sequence[Episode], knows_success: bool) -> Figures:
    """An evaluation. Each distinct task weighs the same. An episode set aside is unsolved, and has no reward."""

    def figures(part: Sequence[Episode]) -> Figures:
        tasks = grouped(part, lambda episode: episode.identity).values()
        shares = [fmean(episode.solved for episode in task) for task in tasks]
        rewards = [reward for task in tasks if (reward := _reward(task)) is not None]
        return {
            "episodes": len(part),
            "tasks": len(tasks),
            "success": fmean(shares) if knows_success else None,
            "interval": wilson(shares, len(part)) if knows_success else None,
            "reward": fmean(rewards) if rewards else None,
        }

    levels = grouped(episodes, lambda episode: episode.task.level)
    kinds = grouped((episode for episode in episodes if episode.kind), lambda episode: episode.kind or "")
    turns = [turn for episode in episodes for turn in episode.turns]
    rewards = [episode.rewards for episode in played(episodes)]
    names = dict.fromkeys(name for row in rewards for name in row)
    return figures(episodes) | {
        "levels": {str(level): figures(levels[level]) for level in sorted(levels)},
        "kinds": {kind: figures(kinds[kind]) for kind in sorted(kinds)},
        "columns": {name: fmean(row.get(name, 0.0) for row in rewards) for name in names},
        "outcomes": dict(Counter(episode.outcome for episode in episodes)),
        "turns": len(turns) / len(episodes),
        "malformed_turns": sum(turn.malformed for turn in turns),
        "malformed_rate": fmean(turn.malformed for turn in turns) if turns else 0.0,
        "truncated_turns": sum(turn.reply.truncated for turn in turns),
        "dropped_turns": sum(episode.dropped for episode in episodes),
    }


def differences(before: Sequence[Episode], after: Sequence[Episode]) -> tuple[list[float], list[float]]:
    """Each distinct task's change in success, and in reward, between two evaluations with their tasks in one order."""
    successes, rewards = [], []
    for pairs in grouped(zip(before, after, strict=True), lambda pair: pair[0].task_id or pair[1].identity).values():
        successes.append(fmean(second.solved - first.solved for first, second in pairs))
        first, second = map(_reward, zip(*pairs, strict=True))
        if first is not None and second is not None:
            rewards.append(second - first)
    return successes, rewards


def gain(before: Sequence[Episode], after: Sequence[Episode], knows_success: bool) -> Figures:
    successes, rewards = differences(before, after)
    return {
        "success": fmean(successes) if knows_success else None,
        "interval": paired_success(successes) if knows_success else None,
        "reward": fmean(rewards) if rewards else None,
        "reward_interval": paired_mean(rewards),
    }


def progress(results: Sequence[Entry], knows_success: bool) -> Figures:
    """From the training episodes, in order: in all, by level, and by quarter."""

    def figures(part: Sequence[Entry]) -> Figures:
        success = fmean(result.outcome == "solved" for result in part) if knows_success else None
        return {"episodes": len(part), "success": success, "reward": fmean(result.reward or 0.0 for result in part)}

    kept = [result for result in results if result.reward is not None]
    levels = grouped(kept, lambda result: result.level)
    quarters = (kept[len(kept) * number // 4 : len(kept) * (number + 1) // 4] for number in range(4))
    return {
        "episodes": len(results),
        "outcomes": dict(Counter(result.outcome for result in results)),
        "first_reward": figures(kept[:ENDS])["reward"] if kept else None,
        "last_reward": figures(kept[-ENDS:])["reward"] if kept else None,
        "levels": {str(level): figures(levels[level]) for level in sorted(levels)},
        "quarters": [figures(part) for part in quarters if part],
    }


def played(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that were not set aside."""
    return [episode for episode in episodes if episode.outcome != "unavailable"]


def outage(episodes: Sequence[Episode]) -> DrillyardError | None:
    """The error to stop with, where most of the episodes were set aside."""
    faults = [episode.fault for episode in episodes if episode.outcome == "unavailable"]
    if len(faults) < MOSTLY * len(episodes):
        return None
    cause = Counter(faults).most_common(1)[0][0]
    return DrillyardError(f"The environment was unavailable in {len(faults)} of {len(episodes)} episodes: {cause}")


def _reward(episodes: Iterable[Episode]) -> float | None:
    rewards = [episode.reward for episode in played(episodes)]
    return fmean(rewards) if rewards else None


def grouped[K](items: Iterable[Any], key: Callable[[Any], K]) -> dict[K, list[Any]]:
    groups: dict[K, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
