"""A report's figures in words, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Figures = Mapping[str, Any]
PHASES = {"before": "before", "warm": "after warm start", "after": "after", "without_pattern": "after, no pattern"}


def evaluation(figures: Figures) -> str:
    parts = [f"reward {figures['reward']:.2f}"] if figures["reward"] is not None else []
    if figures["success"] is not None:
        low, high = figures["interval"]
        parts.insert(0, f"{figures['success']:4.0%} solved [{low:.0%}, {high:.0%}] of {figures['tasks']} tasks")
        if len(figures.get("levels", ())) > 1:
            parts.append(levels({level: part["success"] for level, part in figures["levels"].items()}))
    else:
        parts.append(f"{figures['tasks']} tasks")
    if best := figures.get("pass_at"):
        parts.append(f"pass@{best['k']} {best['success']:.0%} [{best['interval'][0]:.0%}, {best['interval'][1]:.0%}]")
    if rate := figures.get("malformed_rate"):
        parts.append(f"{rate:.1%} of turns malformed")
    if cut := figures.get("truncated_turns"):
        parts.append(f"{cut} replies cut")
    if aside := figures.get("outcomes", {}).get("unavailable"):
        parts.append(f"{aside} set aside")
    return ", ".join(parts)


def levels(success: Mapping[str, float]) -> str:
    return " ".join(f"L{level} {share:.0%}" for level, share in success.items())


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.2g}"


def validation(figures: Figures) -> str:
    parts = [f"{key} {number(figures[key])}" for key in ("loss", "reward") if key in figures]
    parts += [f"{key} {figures[key]:.1%}" for key in ("accuracy", "success") if figures.get(key) is not None]
    return f"validation {', '.join(parts)}"


def imitation_step(line: Figures) -> str:
    if "remembered" in line:
        return f"{line['remembered']} remembered"
    return f"imitation loss {number(line['loss'])}" if "loss" in line else "nothing to imitate"


def reward_step(line: Figures) -> list[str]:
    columns = ", ".join(f"{name} {value:.2f}" for name, value in line["columns"].items() if value)
    parts = [] if line["success"] is None else [levels(line["levels"])]
    parts += [f"reward {line['reward']:.2f}" + f" ({columns})" * (len(line["columns"]) > 1)]
    if "remembered" in line:
        return [*parts, f"{line['remembered']} remembered", f"temperature {line['temperature']:.2f}"]
    if line.get("explained_variance") is None:
        return [*parts, f"equal groups {line['equal_groups']:.0%}"]
    return [*parts, f"explained {line['explained_variance']:.2f}"]


def outcomes(figures: Figures) -> list[str]:
    return [f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in sorted(figures["outcomes"].items())]


def training(figures: Figures) -> list[str]:
    if figures["first_reward"] is None:
        return []
    counts = ", ".join(outcomes(figures))
    rewards = f"{figures['first_reward']:.2f} in the first 50 to {figures['last_reward']:.2f} in the last"
    return [
        f"Training episodes: {counts}." + f" Mean reward went from {rewards}." * (figures["episodes"] >= 100),
        "  by level:   " + ", ".join(f"L{level} {_brief(part)}" for level, part in figures["levels"].items()),
        "  by quarter: " + ", ".join(map(_brief, figures["quarters"])),
    ]


def trends(lines: Sequence[Figures]) -> str:
    """Each reward column, from the first half of these steps to the second."""
    halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    names = dict.fromkeys(name for line in lines for name in line["columns"])
    means = {name: [fmean(line["columns"].get(name, 0) for line in half) for half in halves] for name in names}
    return f"over {len(lines)} steps: " + ", ".join(
        f"{name} {old:.3g} -> {new:.3g}" for name, (old, new) in means.items()
    )


def alert(found: Figures) -> str:
    numbers = ",".join(map(str, found.get("episodes", ())))
    examples = f" See `drillyard episodes RUN --number {numbers}`." if numbers else ""
    return f"Alert ({found['kind']}): {found['message']}{examples}"


def course(report: Figures) -> str:
    """How the optimiser steps went."""
    times = ", ".join(f"{key} {report['time'].get(key, 0):.1f} s" for key in ("forward", "backward", "optimizer"))
    text = f"{'Converged after' if report['converged'] else 'Took'} {report['steps']:,} steps"
    text += f", of which {report['skipped_steps']} were skipped" if report["skipped_steps"] else ""
    text += f": {times}, peak memory {report['peak_gigabytes']:.1f} GB." if "forward" in report["time"] else "."
    if best := report["best"]:
        text += f" Kept the weights of step {best['step']}, with {validation(best)}."
    return text


def verdict(report: Figures) -> str:
    if not (gain := report["gain"]):
        return "There is no verdict, because evaluation was off."
    interval = gain["interval"] or gain["reward_interval"]
    if interval and interval[0] > 0:
        finding = "It learned"
    else:
        finding = "It got worse" if interval and interval[1] < 0 else "No clear change"
    text = f"{finding}: {change(gain)} on held-out tasks."
    if gain["success"] is None:
        text += " Nothing says what counts as solved, so this rests on reward alone."
    if own := report.get("gain_after_warm"):
        text += f" The reward steps' own part is {change(own)}."
    if any(found["kind"] == "reward_hacking" for found in report.get("alerts", ())):
        text += " It seems to be gaming the reward."
    if kinds := report.get("stopped_by"):
        text += f" Training was stopped by the alert {kinds[0]}."
    return text


def summary(report: Figures) -> list[str]:
    rows = [f"{label:<18} {evaluation(report[phase])}" for phase, label in PHASES.items() if report.get(phase)]
    return [
        *rows,
        *training(report["training"]),
        course(report),
        verdict(report),
        *report.get("notices", ()),
        *map(alert, report["alerts"]),
    ]


def _brief(figures: Figures) -> str:
    reward = f"reward {figures['reward']:.2f}"
    return reward if figures["success"] is None else f"{figures['success']:.0%} ({reward})"


def change(gain: Figures) -> str:
    if gain["success"] is not None:
        low, high = gain["interval"]
        return f"{100 * gain['success']:+.0f} points of success [{100 * low:+.0f}, {100 * high:+.0f}]"
    if gain["reward_interval"] is None:
        return "too few rewards to compare"
    low, high = gain["reward_interval"]
    return f"{gain['reward']:+.3g} reward [{low:+.3g}, {high:+.3g}]"
