"""An `sft` report's figures in words and tables, for the terminal and the page alike."""

from collections.abc import Sequence

from drillyard.views import words
from drillyard.views.words import Figures

Table = Sequence[Sequence[str]]  # the first row is the header


def agents_table(report: Figures) -> Table:
    agents = report["data"]["agents"]
    keys = ["train", "validation", "test", "dropped", "per_epoch", "tokens", "targets", "longest"]
    if not any(agent["validation"] for agent in agents.values()):
        keys.remove("validation")
    rows = [
        [name, *(f"{agent[key]:,}" for key in keys), report["agent_tokens"].get(name, "")]
        for name, agent in agents.items()
    ]
    return [["agent", *(key.replace("_", " ") for key in keys), "token" * bool(report["agent_tokens"])], *rows]


def notes(report: Figures) -> list[str]:
    """What did not go into training as it was."""
    data = report["data"]
    lines = [f"Dropped {rows['rows']:,} ({why}), first {rows['first']}." for why, rows in data["dropped"].items()]
    if cut := data["cut"]:
        lines.append(
            f"Cut {cut['rows']:,} at --max-length, first {cut['first']}. A chat loses its last turns; text is split."
        )
    if unread := [name for name, file in data["files"].items() if not file["split"]]:
        lines.append(f"Not read, being in no format that is known: {_some(unread)}.")
    if data["ignored_columns"]:
        lines.append(f"Ignored columns: {', '.join(data['ignored_columns'])}. To use one, see --columns.")
    return lines


def results_table(report: Figures) -> Table:
    if not report["after"]:
        return []
    rows = [["held out", "rows", "loss before", "after", "token swapped", "accuracy before", "after"]]
    for name, after in report["after"]["agents"].items():
        before, swapped = (report[key] and report[key]["agents"][name] for key in ("before", "swapped"))
        losses = [words.number(part and part["loss"]) for part in (before, after, swapped)]
        rows.append([name, str(after["rows"]), *losses, f"{before['accuracy']:.1%}", f"{after['accuracy']:.1%}"])
    return rows if report["swapped"] else [row[:4] + row[5:] for row in rows]


def verdict(report: Figures) -> str:
    if not (change := report["change"]) or not change["interval"]:
        return "There is no verdict, because too few rows were held out, or their loss is not finite."
    low, high = change["interval"]
    finding = "It learned" if high < 0 else "It got worse" if low > 0 else "No clear change"
    text = f"{finding}: the loss of a held-out row moved by {change['loss']:+.3f} [{low:+.3f}, {high:+.3f}]."
    if (swapped := report["swapped_change"]) and swapped["interval"]:
        low, high = swapped["interval"]
        text += f" Another agent's token moves it by {swapped['loss']:+.3f} [{low:+.3f}, {high:+.3f}]."
    return text


def effort(report: Figures) -> list[str]:
    sizes, rates = report["parameters"], report["throughput"]
    speed = f"{rates['rows_per_second']:.1f} rows and {rates['tokens_per_second']:,.0f} tokens a second"
    return [f"Trained {sizes['trainable']:,} of {sizes['total']:,} weights, at {speed}.", words.course(report)]


def data(report: Figures) -> list[str]:
    splits = {name: file["split"] for name, file in report["data"]["files"].items() if file["split"]}
    named = _some([name if split == "train" else f"{name} ({split})" for name, split in splits.items()])
    return [f"{report['data']['rows']:,} rows from {named}", *_aligned(agents_table(report)), *notes(report)]


def summary(report: Figures) -> list[str]:
    alerts = list(map(words.alert, report["alerts"]))
    if "run" not in report:
        example = ["", "A training row, with its targets between ⟦ and ⟧:", report["example"].replace("\r\n", "\n"), ""]
        return [*data(report), *example, f"Training would take {report['steps']:,} steps.", *alerts]
    return [*_aligned(results_table(report)), *effort(report), verdict(report), *alerts]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    rows = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)] for row in table)
    return ["  ".join(row).rstrip() for row in rows]
