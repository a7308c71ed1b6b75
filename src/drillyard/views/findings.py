"""The results of the verbs that train nothing, in words."""

import shlex

from drillyard.views import words
from drillyard.views.words import Figures


def evaluation(report: Figures) -> list[str]:
    if not (change := report.get("difference")):
        kinds = [f"  {kind:<22} {words.evaluation(part)}" for kind, part in report["kinds"].items()]
        return [words.evaluation(report).lstrip(), *kinds]
    sides = [
        f"{label:<8} {words.evaluation(part)}" for label, part in (("policy", report), ("against", report["against"]))
    ]
    return [*sides, *(f"  {label:<22} {text}" for label, text in differences(change)), comparison(change)]


def differences(change: Figures) -> list[tuple[str, str]]:
    parts = {f"level {level}": part for level, part in change["levels"].items() if len(change["levels"]) > 1}
    parts |= {f"pass@{change['pass_at']['k']}": change["pass_at"]} if "pass_at" in change else {}
    return [(label, words.change(part)) for label, part in [*parts.items(), *change["kinds"].items()]]


def comparison(change: Figures) -> str:
    if change["better"]:
        return f"The policy is {'better' if change['better'] == 'policy' else 'worse'}: {words.change(change)}."
    more = change["more_episodes"]
    advice = f" If it is that large, about {more:,} more episodes on new tasks would show it." if more else ""
    return f"No clear difference: {words.change(change)}.{advice}"


def check(report: Figures) -> list[str]:
    lines = [f"{found['status'].upper():<5} {found['name']:<9} {found['message']}" for found in report["checks"]]
    return [*lines, "The environment passes." if report["ok"] else "The environment fails."]


def episodes(report: Figures) -> list[str]:
    lines = []
    for shown in report["shown"]:
        about = [f"step {shown['step']}", f"{shown['split']} task", f"level {shown['level']}", shown["kind"]]
        lines += [
            f"--- {shown['phase']} episode {shown['number']}: {', '.join(filter(None, about))}",
            shown["transcript"],
            "",
        ]
    lines.append(_counts(report))
    for key in ("phases", "levels", "kinds"):
        parts = report[key].items() if 1 < len(report[key]) <= 50 else ()
        lines += [f"  {'level ' * (key == 'levels') + name:<22} {_counts(part)}" for name, part in parts]
    if exported := report.get("exported"):
        left = f" Left out {exported['held_out']:,} of held-out tasks." * bool(exported["held_out"])
        if untaught := exported["untaught"]:
            left += f" In {untaught:,}, every reply is malformed or cut, so sft will drop them."
        lines.append(f"Wrote {exported['file']} with {_counts(exported)}.{left}")
    return lines


def export(report: Figures) -> list[str]:
    lines = [
        *_files(report),
        f"Wrote {report['out']}. Loaded again, its logits are within {report['difference']:.2%} of the run's.",
    ]
    if report["format"] == "ollama":
        lines.append(f"Next: ollama create NAME -f {shlex.quote(report['out'])}/Modelfile")
    return lines


def push(report: Figures) -> list[str]:
    where = f"{report.get('url', report['repo'])}{', in private' * report['private']}"
    return [*_files(report), f"Uploaded to {where}." if "url" in report else f"These would go to {where}."]


def _files(report: Figures) -> list[str]:
    return [f"{size:>15,}  {name}" for name, size in report["files"].items()]


def _counts(figures: Figures) -> str:
    parts = words.outcomes(figures)
    parts += [] if figures["reward"] is None else [f"mean reward {figures['reward']:.2f}"]
    return f"{figures['episodes']:,} episode{'s' * (figures['episodes'] != 1)}" + f": {', '.join(parts)}" * bool(parts)
