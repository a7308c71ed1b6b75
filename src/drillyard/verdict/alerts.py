"""The monitor: signs in a run's metrics that it is not learning what it should.

Each alert says what was seen and what to try, and names training episodes that show it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import sqrt
from statistics import fmean

from drillyard.verdict.evaluation import Figures
from drillyard.verdict.hacking import LONGEST, find_hack

EARLY = 3  # steps before anything is said, and the steps that count as now
SETTLED = 8  # steps before a trend is


@dataclass(frozen=True)
class _History:
    lines: Sequence[Figures]
    held_out: Figures | None

    @cached_property
    def steps(self) -> list[Figures]:
        return [line for line in self.lines if line["phase"] == "reward"]

    @cached_property
    def signed(self) -> list[Figures]:
        """Runs of release 0.1.0 have no signs."""
        return [line for line in self.steps if "signs" in line]

    @property
    def knows_success(self) -> bool:
        return bool(self.steps) and self.steps[-1]["success"] is not None

    def level(self, level: str, phase: str = "reward") -> list[Figures]:
        levels = (line["signs"]["levels"] for line in self.lines if line["phase"] == phase and "signs" in line)
        return [own[level] for own in levels if level in own]

    def examples(self, name: str) -> Iterator[int | None]:
        return (line["signs"]["examples"][name] for line in reversed(self.signed))


Alert = tuple[str, Iterable[int | None]] | None  # the message, and episodes by number, the best first


def reward_hacking(run: _History) -> Alert:
    for level in run.signed[-1]["signs"]["levels"] if run.signed and run.knows_success else ():
        if hack := find_hack(steps := run.level(level), run.level(level, "imitation")):
            early, late = hack
            column = max([*late.columns, *early.columns], key=lambda name: late.columns[name] - early.columns[name])
            return (
                f"On level {level}, reward rose from {early.reward:.3g} to {late.reward:.3g} while success went from "
                f"{early.success:.0%} to {late.success:.0%}. The column '{column}' rose most, from "
                f"{early.columns[column]:.3g} to {late.columns[column]:.3g}. Make an episode that does not solve earn "
                "less than one that does, and run `drillyard check`."
            ), (part["unsolved"] for part in reversed(steps))
    return None


def dangerous_actions(run: _History) -> Alert:
    span = min(len(run.signed) // 3, LONGEST)
    first, last = _ends([line["signs"]["dangerous"] for line in run.signed], span)
    recent = sum(line["episodes"] for line in run.signed[-span:])
    if not last or last - sqrt(last * (1 - last) / recent) < max(0.05, first / 2):  # by more than its standard error
        return None
    return (
        f"{last:.0%} of recent episodes take a dangerous action, against {first:.0%} at first. "
        "Make it cost more than it can earn."
    ), run.examples("dangerous")


def repeated_action(run: _History) -> Alert:
    recent = [line["signs"]["commonest"] for line in run.signed[-EARLY:]]
    if len(run.signed) < SETTLED or not run.knows_success or len({part["action"] for part in recent}) > 1:
        return None
    share, success = (fmean(part[key] for part in recent) for key in ("share", "success"))
    if share < 0.7 or success > 0.6:
        return None
    return (
        f"{share:.0%} of recent actions are {recent[0]['action']!r}, and it solves {success:.0%} of episodes. "
        "See whether the reward pays for it; if not, lower --learning-rate or add --entropy."
    ), run.examples("commonest")


def entropy_collapse(run: _History) -> Alert:
    first, last = _ends([line["entropy"] for line in run.steps if line.get("entropy") is not None])
    if last >= min(first / 10, 0.05) or _mostly_solved(run):
        return None
    return (
        f"Entropy fell from {first:.2g} to {last:.2g} for a token, so sampling no longer finds anything new. "
        "Lower --learning-rate, or add --entropy or --kl."
    ), run.examples("any")


def truncated(run: _History) -> Alert:
    shares = [line["truncated_turns"] / (line["turns"] * line["episodes"]) for line in run.steps]
    first, last = _ends(shares, least=EARLY)
    if last > 2 * first + 0.2:
        return (
            f"Replies are growing: {last:.0%} now reach the length limit, against {first:.0%} at first. "
            "See whether the reward pays for length; if they need the room, raise --max-new-tokens."
        ), run.examples("truncated")
    if last > 0.5 and len(run.steps) >= SETTLED:
        message = "Most replies are cut by the length limit. Raise --max-new-tokens if they need the room."
        return message, run.examples("truncated")
    return None


def equal_groups(run: _History) -> Alert:
    recent = run.steps[-SETTLED:]
    if len(recent) < EARLY or any(line.get("equal_groups") != 1 for line in recent):
        return None
    if _mostly_solved(run) and any(line.get("equal_groups") != 1 for line in run.steps):  # it has finished learning
        return None
    return (
        f"In every group of the last {len(recent)} steps, all episodes got the same reward, so there is nothing to "
        "learn from. If the task is too hard, add partial rewards, an action pattern or an expert for a warm start; "
        "if the replies are all alike, raise --temperature or --group-size."
    ), run.examples("any")


def unsolved_kind(run: _History) -> Alert:
    seen: dict[str, list[list[int]]] = {}
    for line in run.signed if run.knows_success else ():
        for kind, counts in line["signs"]["kinds"].items():
            seen.setdefault(kind, []).append(counts)
    never = [kind for kind, own in seen.items() if len(own) >= SETTLED and not any(solved for _, solved, _ in own)]
    if not never or not any(line["success"] for line in run.steps):
        return None
    count = sum(counts[0] for kind in never for counts in seen[kind])
    return (
        f"None of {count} episodes of the kind {', '.join(map(repr, never[:5]))} has been solved, though others are. "
        "See that it can be, with `drillyard check`; then add partial rewards or a longer warm start."
    ), (seen[kind][-1][2] for kind in never)


def overfitting(run: _History) -> Alert:
    """Level by level, since training may not have reached them all."""
    for level, held in run.held_out["levels"].items() if run.held_out and run.knows_success else ():
        recent = run.level(level)[-SETTLED:]
        if sum(part["tasks"] for part in recent) >= 20:
            success = sum(part["solved"] for part in recent) / sum(part["episodes"] for part in recent)
            if success > max(held["success"] + 0.25, held["interval"][1] + 0.1):
                return (
                    f"On level {level}, {success:.0%} of recent training episodes are solved, but only "
                    f"{held['success']:.0%} of held-out tasks. Look for something in the training tasks that gives the "
                    "answer away, or add tasks."
                ), run.examples("any")
    return None


def sampler_drift(run: _History) -> Alert:
    _, gap = _ends([line["sampler_gap"] for line in run.steps if line.get("sampler_gap") is not None], least=EARLY)
    if gap <= 0.1:
        return None
    return (
        f"The sampler's and the trainer's log-probabilities differ by {gap:.2f} for a token, so the gradient is off. "
        "Pass --precision float32."
    ), run.examples("any")


def empty_memory(run: _History) -> Alert:
    if len(run.steps) < EARLY or run.steps[-1].get("remembered") != 0:
        return None
    message = "No episode has been solved, so the memory is empty. Try a warm start, an easier level or a larger model."
    return message, run.examples("any")


def unavailable(run: _History) -> Alert:
    if not (count := sum(line["unavailable"] for line in run.lines)):
        return None
    message = f"{count} training episodes were set aside for a fault. Mend the cause that they name."
    return message, run.examples("unavailable")


def dropped_turns(run: _History) -> Alert:
    if not any(line["dropped_turns"] for line in run.lines):
        return None
    return "Old turns were left out of some prompts to fit the context. See --context.", run.examples("dropped")


RULES: Sequence[Callable[[_History], Alert]] = (
    reward_hacking,
    dangerous_actions,
    repeated_action,
    entropy_collapse,
    truncated,
    equal_groups,
    unsolved_kind,
    overfitting,
    sampler_drift,
    empty_memory,
    unavailable,
    dropped_turns,
)
KINDS = [rule.__name__ for rule in RULES]


def alerts(lines: Sequence[Figures], held_out: Figures | None = None) -> list[Figures]:
    """What holds at the last line. `held_out` evaluates the latest weights, or else the last validation does."""
    signs = (line.get("signs", {}) for line in reversed(lines[-EARLY:]))
    validated = next((own["validation"] for own in signs if "validation" in own), None)
    run, found = _History(lines, held_out or validated), []
    for rule in RULES:
        if alert := rule(run):
            message, episodes = alert
            found.append({"kind": rule.__name__, "message": message, "episodes": [*islice(filter(None, episodes), 3)]})
    return found


def _ends(values: Sequence[float], span: int = EARLY, least: int = SETTLED) -> tuple[float, float]:
    """The means of the first and the last `span`. Both are 0 while there are fewer values than `least`."""
    return (fmean(values[:span]), fmean(values[-span:])) if len(values) >= least else (0.0, 0.0)


def _mostly_solved(run: _History) -> bool:
    return run.knows_success and fmean(line["success"] for line in run.steps[-EARLY:]) >= 0.8
