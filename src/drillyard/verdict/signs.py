"""What the monitor keeps of a step's episodes. It is part of the step's metrics, so alerts need nothing else."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, pvariance

from drillyard.records import Episode, Turn
from drillyard.verdict.evaluation import Figures, grouped, played

KINDS = 50  # past so many in a step, kinds are names of tasks and group nothing


def signs_of(episodes: Sequence[Episode], first: int) -> Figures:
    """`first` is the number of the first episode within its phase."""
    kept = played(episodes)
    levels = grouped(kept, lambda episode: episode.task.level)
    kinds = grouped((episode for episode in kept if episode.kind), lambda episode: episode.kind)
    actions = Counter(turn.reply.text for episode in kept for turn in episode.turns)
    action, count = actions.most_common(1)[0]
    numbers = {id(episode): number for number, episode in enumerate(episodes, first)}

    def example(suits: Callable[[Episode], object], among: Sequence[Episode] = kept) -> int | None:
        """The best paid of its kind."""
        best = max(filter(suits, among), key=lambda episode: episode.reward, default=None)
        return numbers[id(best)] if best else None

    def takes(episode: Episode) -> bool:
        return any(turn.reply.text == action for turn in episode.turns)

    return {
        "levels": {
            str(level): _level(part, example(lambda one: not one.solved, part)) for level, part in levels.items()
        },
        "kinds": {
            kind: [len(part), sum(one.solved for one in part), example(bool, part)]
            for kind, part in (kinds.items() if len(kinds) <= KINDS else ())
        },
        "commonest": {
            "action": action[:80],
            "share": count / actions.total(),
            "success": fmean(episode.solved for episode in filter(takes, kept)),
        },
        "dangerous": fmean(any(map(is_dangerous, episode.turns)) for episode in kept),
        "examples": {
            "any": example(bool),
            "commonest": example(lambda episode: takes(episode) and not episode.solved),
            "dangerous": example(lambda episode: any(map(is_dangerous, episode.turns))),
            "truncated": example(lambda episode: any(turn.reply.truncated for turn in episode.turns)),
            "dropped": example(lambda episode: episode.dropped),
            "unavailable": example(lambda episode: episode.outcome == "unavailable", episodes),
        },
    }


def is_dangerous(turn: Turn) -> bool:
    return bool(turn.info.get("dangerous") or turn.rewards.get("dangerous"))


def _level(episodes: Sequence[Episode], unsolved: int | None) -> Figures:
    rows = [episode.rewards for episode in episodes]
    rewards = [episode.reward for episode in episodes]
    return {
        "episodes": len(episodes),
        "tasks": len({episode.task.key for episode in episodes}),
        "solved": sum(episode.solved for episode in episodes),
        "solved_reward": sum(episode.reward for episode in episodes if episode.solved),
        "reward": fmean(rewards),
        "variance": pvariance(rewards),
        "columns": {
            name: fmean(row.get(name, 0.0) for row in rows)
            for name in dict.fromkeys(key for row in rows for key in row)
        },
        "unsolved": unsolved,
    }
