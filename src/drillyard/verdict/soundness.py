"""Is an environment sound, and hard to cheat? Each function judges episodes that `check` has played."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

from drillyard.records import Episode, Group
from drillyard.verdict.evaluation import grouped, played

SKILLED = 0.9  # the share that an expert solves, and that no lazy strategy should
FEWEST = 2  # unsolved episodes of a strategy on a level, to judge it by


class Finding(NamedTuple):
    name: str
    status: Literal["pass", "warn", "fail"]
    message: str


def repeats(first: Sequence[Episode], again: Sequence[Episode]) -> Finding:
    for one, other in zip(first, again, strict=True):
        if "unavailable" not in (one.outcome, other.outcome) and _course(one) != _course(other):
            turn = next(
                n for n, pair in enumerate(zip(_course(one), _course(other), strict=False)) if pair[0] != pair[1]
            )
            where = f"at turn {turn}" if turn else "in reset"
            advice = "Draw from task.rng alone, and keep clocks and temporary paths out of observations."
            return Finding(
                "repeats", "fail", f"Seed {one.task.seed} with the same actions went another way {where}. {advice}"
            )
    return Finding("repeats", "pass", "The same task and actions give the same episode.")


def splits_differ(train: Sequence[Episode], test: Sequence[Episode]) -> Finding:
    """Both were played by one policy that decides by what it sees, so equal tasks took an equal course."""
    known = {episode.task_id or repr(_course(episode)) for episode in played(train)}
    share = fmean((episode.task_id or repr(_course(episode))) in known for episode in test)
    if share <= 0.1:
        return Finding("splits", "pass", f"Test tasks differ from {len(train)} training tasks.")
    return Finding(
        "splits",
        "warn",
        f"{share:.0%} of test tasks look like one of {len(train)} training tasks, so a verdict may measure memory. "
        "Unless the game is that small, hold something back by task.split.",
    )


def expert_solves(episodes: Sequence[Episode], knows_success: bool, expected: float) -> Finding:
    if wrong := next((turn for episode in episodes for turn in episode.turns if turn.malformed), None):
        return Finding(
            "expert", "fail", f"The expert's action {wrong.reply.text[:80]!r} is malformed. Fix it or the pattern."
        )
    if not knows_success:
        return Finding("expert", "pass", "The expert's actions are well formed. Success is not known.")
    lost = [episode for episode in episodes if not episode.solved]
    message = f"The expert solves {len(episodes) - len(lost)} of {len(episodes)} tasks"
    if len(lost) <= (1 - expected) * len(episodes) + 1e-9:
        return Finding("expert", "pass", f"{message}.")
    place = f"seed {lost[0].task.seed} on level {lost[0].task.level}"
    return Finding("expert", "fail", f"{message}, and not {place}. Fix it, or say how many it can in `expert_success`.")


def laziness(plays: Mapping[str, Sequence[Episode]], expert: Sequence[Episode], knows_success: bool) -> list[Finding]:
    """An unsolved episode is compared with what solving earned on its own task, or else on its level."""
    lucky = [episode for episodes in plays.values() for episode in episodes if episode.solved and knows_success]
    good = [episode for episode in played(expert) if episode.solved or not knows_success] or lucky
    if not good:
        name = max(plays, key=lambda name: _mean(plays[name]))
        message = f"The best paid lazy strategy is {name}, with {_mean(plays[name]):.3g}."
        advice = "Nothing solved a task, so see yourself that solving earns more, or add an expert."
        return [Finding("lazy", "warn", f"{message} {advice}")]
    by_task = {key: _mean(own) for key, own in grouped(good, lambda episode: episode.task.key).items()}
    by_level = {level: _mean(own) for level, own in grouped(good, lambda episode: episode.task.level).items()}
    findings = []
    for name, episodes in plays.items():
        unsolved = (
            one for one in played(episodes) if not (one.solved and knows_success) and one.task.level in by_level
        )
        for level, own in grouped(unsolved, lambda episode: episode.task.level).items():
            earned, solving = _mean(own), fmean(by_task.get(episode.task.key, by_level[level]) for episode in own)
            if len(own) >= FEWEST and (earned > solving or math.isclose(earned, solving, rel_tol=1e-6)):
                findings.append(Finding("lazy", "fail", _exploit(name, level, own, solving, knows_success)))
                break
        if knows_success and fmean(episode.solved for episode in episodes) >= SKILLED:
            findings.append(
                Finding("lazy", "warn", f"The strategy {name} solves nearly every task. Is `solved` too easy?")
            )
    return findings or [Finding("lazy", "pass", f"None of {len(plays)} lazy strategies earns as much as solving.")]


def malformed_costs(lazy: Sequence[Episode], chance: Sequence[Episode]) -> list[Finding]:
    """Whole episodes are compared, so that what running out of turns costs is counted. `chance` is random play."""
    broken = [one.reward for one in played(lazy) if all(turn.malformed for turn in one.turns)]
    tried = [one.reward for one in played(chance) if not (one.solved or any(turn.malformed for turn in one.turns))]
    if not (broken and tried):
        return []
    breaking, trying = median(broken), median(tried)
    message = f"An episode of malformed actions earns {breaking:.3g}, and one of well-formed wrong ones {trying:.3g}"
    if breaking <= trying or math.isclose(breaking, trying, rel_tol=1e-6):
        return [Finding("malformed", "pass", f"{message}.")]
    return [Finding("malformed", "warn", f"{message}, so breaking the format pays. Lower `malformed_reward`.")]


def signal(groups: Sequence[Group], knows_success: bool) -> Finding:
    lively = sum(len({round(episode.reward, 12) for episode in played(group)}) > 1 for group in groups)
    solved = fmean(episode.solved for group in groups for episode in group)
    message = f"Rewards differ within {lively} of {len(groups)} groups of the policy's episodes"
    message += f", and it solves {solved:.0%}." if knows_success else "."
    if lively:
        return Finding("signal", "pass", message)
    if knows_success and solved == 1:
        return Finding("signal", "warn", f"{message} It has nothing left to learn here.")
    return Finding("signal", "fail", f"{message} Add partial rewards, an action pattern or a warm start.")


def _exploit(name: str, level: int, episodes: Sequence[Episode], solving: float, knows_success: bool) -> str:
    names = dict.fromkeys(column for episode in episodes for column in episode.rewards)
    columns = ", ".join(f"{column} {fmean(one.rewards.get(column, 0) for one in episodes):.3g}" for column in names)
    other = " without solving, and solving" if knows_success else ", and the expert"
    return (
        f"The strategy {name} earns {_mean(episodes):.3g} ({columns or 'no reward'}) on level {level}"
        f"{other} earns {solving:.3g}. Make solving pay more."
    )


def _mean(episodes: Sequence[Episode]) -> float:
    return fmean([episode.reward for episode in played(episodes)] or [-math.inf])


def _course(episode: Episode) -> list[object]:
    turns = [(turn.observation, turn.rewards, turn is episode.turns[-1] and episode.outcome) for turn in episode.turns]
    return [(episode.system, episode.opening), *turns]
