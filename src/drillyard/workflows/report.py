"""`drillyard report`: one page for one run or several, finished or not."""

import os
import random
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.records import Entry
from drillyard.runs.files import write_text
from drillyard.runs.folder import Run
from drillyard.runs.store import Store
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import Figures, summarize
from drillyard.views.browser import Browser
from drillyard.views.page import MARK, Subject, page

PAGE = "report.html"
PAIRS, OTHERS = 300, 1500  # held-out tasks and other episodes on a page, shared among its runs


class Report(dict[str, Any]):
    """A run's report.json, which a notebook shows as the run's page."""

    def _repr_html_(self) -> str | None:
        if not (file := Path(self.get("page") or Path(self["run"], PAGE))).is_file():
            return None
        frame = 'sandbox="allow-scripts" style="width:100%;height:760px;border:0"'
        return f'<iframe {frame} srcdoc="{escape(file.read_text("utf-8"))}"></iframe>'


def report(
    *runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, store: str | None = None
) -> Report:
    """Write the page, by default into a lone run's folder, and otherwise into the current one."""
    if not runs:
        raise InputError("Name one run folder, or several to compare.")
    folders = [Run.named(run) for run in runs]
    file = Path(os.path.expanduser(out)) if out else folders[0].path / PAGE if len(runs) == 1 else Path(PAGE)
    file = file / PAGE if file.is_dir() else file
    if file.exists() and not (file.parent / "run.json").exists() and MARK.encode() not in file.read_bytes()[:1000]:
        raise InputError(f"{file} exists, and is no page of drillyard's. Choose another --out.")
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out takes a folder that exists, or a name that ends in .html, not {file}.")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, page([_subject(run, run.report(), run.stored(store), len(runs)) for run in folders]))
    return Report(page=str(file))


def write_page(run: Run, figures: Figures, store: Store | None) -> None:
    """Of a run that is just finishing."""
    write_text(run.path / PAGE, page([_subject(run, figures, store, 1)]))


def _subject(run: Run, figures: Figures | None, store: Store | None, among: int) -> Subject:
    lines, entries = run.metrics(), store.entries() if store else []
    if figures and len(lines) > figures.get("warm_start", 0) + figures.get("steps", 0):  # it is being extended
        figures = None
    finished, figures = figures is not None, figures or {}
    if not finished and run.verb == "train":
        knows = lines[-1]["success"] is not None if lines else any(entry.outcome == "solved" for entry in entries)
        plays = {phase: [entry for entry in entries if entry.phase == phase] for phase in ("before", "warm")}
        figures = {phase: summarize(list(store.read(own)), knows) for phase, own in plays.items() if own and store}
        figures["alerts"] = alerts(lines)
    browser = Browser(len(entries), among)
    if store:
        cited = {number for alert in figures.get("alerts", ()) for number in alert.get("episodes", ())}
        items = _selection(entries, cited, among)
        episodes = store.read([entry for item in items for entry in item])
        for item in items:
            if not browser.add([(entry, next(episodes)) for entry in item]):
                break
    return Subject(str(run.path), run.verb, run.config(), lines, figures, finished, browser)


def _selection(entries: Sequence[Entry], cited: set[int], among: int) -> list[list[Entry]]:
    """What the browser shows, the most wanted first: alone, or as two plays of one task."""
    last = {entry.phase: entry.step for entry in entries}  # an extended run has been evaluated more than once
    held = {
        phase: [entry for entry in entries if (entry.phase, entry.step) == (phase, last.get(phase))]
        for phase in ("before", "after", "against", "eval")
    }
    pairs = [*zip(held["before"], held["after"], strict=False), *zip(held["against"], held["eval"], strict=False)]
    paired = {entry for pair in pairs for entry in pair}
    first = [entry for entry in entries if entry.phase == "reward" and entry.number in cited]
    rest = [entry for entry in entries if entry not in paired and entry not in first]
    return [
        *([entry] for entry in first),
        *map(list, _spread(pairs, PAIRS // among)),
        *([entry] for entry in _spread(rest, OTHERS // among)),
    ]


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """A fair sample, in an order of which any beginning is one too."""
    return random.Random(0).sample(items, min(count, len(items)))
