"""A supervised run of a language model: mark the held-out rows, train, and mark them again."""

import json
from collections.abc import Mapping
from typing import Any

from drillyard import team
from drillyard.data.conversations import Corpus
from drillyard.errors import InputError
from drillyard.learners.examples import ALL, Examples
from drillyard.model.loading import load_chat, load_network, settings_of
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import SftOptions
from drillyard.runs.files import write_text
from drillyard.runs.folder import Run, taught_to
from drillyard.runs.manner import Manner, common
from drillyard.verdict.evaluation import Figures
from drillyard.verdict.likelihood import Mark, change, summarize
from drillyard.views import tuning
from drillyard.views.curves import write_loss_curve
from drillyard.views.terminal import Terminal
from drillyard.workflows.course import Course
from drillyard.workflows.ending import conclude
from drillyard.workflows.interrupts import stopped
from drillyard.workflows.ledger import Ledger
from drillyard.workflows.sft_lesson import SftLesson, steps_of
from drillyard.workflows.weights import save_weights


class Tuner:
    """Making one renders and checks every row, and reads no weights."""

    def __init__(self, corpus: Corpus, options: SftOptions) -> None:
        self.options = options
        names = {row.agent for row in corpus.rows if row.agent}
        spelling = options.agent_prefix, options.agent_suffix
        self.chat = load_chat(options.model, options, options.max_length, names, spelling).playing(None)
        if self.chat.agents and corpus.rows and not names:
            raise InputError(
                f"The model plays agents, and the data names none. Pass --agent: {', '.join(self.chat.agents)}."
            )
        firsts = (row.messages[0] if row.messages else {} for row in corpus.rows)
        system = common((first["content"] if first.get("role") == "system" else "" for first in firsts), "")
        self.manner = Manner(system, common((row.tools for row in corpus.rows), ()), thinking=options.thinking)
        self.examples = Examples(corpus, self.chat, options, team.led(lambda: taught_to(options.model)))
        self.steps = steps_of(self.examples, options)[1]

    def preview(self) -> Figures:
        tested = {row.agent for row in self.examples.splits["test"]}
        untested = [agent or ALL for agent in self.examples.quotas if agent not in tested and self.options.held_out]
        message = f"No row of {', '.join(untested)} is held out, since too few of them differ in what the user says."
        return {
            "model": self.options.model,
            "data": self.examples.statistics(),
            "agent_tokens": self.chat.agents,
            "example": self.examples.shown(),
            "steps": self.steps,
            "alerts": [{"kind": "nothing_held_out", "message": message}] if untested else [],
        }

    def load(self) -> None:
        self.network = load_network(self.options.model, self.options, self.chat)

    def settings(self) -> dict[str, Any]:
        return settings_of(self.options, self.network) | {"steps": self.steps, "epochs": None, "out": None}

    def train(self, run: Run, settings: Mapping[str, Any] | None = None) -> Figures:
        """`settings` replace the saved ones, once the checkpoint has been found to agree with them."""
        network, options, test = self.network, self.options, self.examples.splits["test"]
        lesson, ledger = SftLesson(network, self.examples, options), Ledger(run, options, network.watch)
        team.led(lambda: run.save_taught((row.key for row in self.examples.splits["train"]), options.model))
        report = {"run": str(run.path)} | self.preview()
        with Terminal() as terminal:
            terminal.begin(run.path, options.model, network.describe(), ledger.step)
            terminal.say("\n".join(tuning.data(report)))
            try:
                terminal.training("marking held-out rows", None)
                before = self._before(run, lesson)
                network.watch.lap("evaluation")
                optimizer = Optimizer(network.trainable, options, self.steps, ledger.monitor, scaler=network.scaler)
                course = Course(lesson, optimizer, ledger, options, self.steps, run)
                if settings and team.leads():
                    run.save_config(settings)
                summary = course.teach(terminal)
                save_weights(network, run.path, options.full)
                terminal.training("marking held-out rows", None)
                after, swapped = lesson.marks(test), lesson.marks(lesson.swapped(test))
            except KeyboardInterrupt:
                raise stopped(run, ledger.saved) from None
        seconds = sum(line["seconds"] for line in ledger.lines)
        rates = {f"{key}_per_second": sum(line[key] for line in ledger.lines) / seconds for key in ("rows", "tokens")}
        report |= summary | {
            "alerts": report["alerts"] + summary["alerts"],
            "parameters": network.sizes(),
            "throughput": rates,
            "before": summarize(before) if test else None,
            "after": summarize(after) if test else None,
            "change": change(before, after) if test else None,
            "swapped": summarize(swapped) if swapped else None,
            "swapped_change": change(after, swapped) if swapped else None,
        }
        team.led(lambda: write_loss_curve(run.path, report, ledger.lines))
        return team.led(lambda: conclude(run, report, self.manner))

    def _before(self, run: Run, lesson: SftLesson) -> list[Mark]:
        """Kept with the run, so that a resume does not pay for it again."""
        if not team.led((path := run.path / "before.json").exists):
            marks = lesson.marks(self.examples.splits["test"])
            team.led(lambda: write_text(path, json.dumps(marks)))
        return [Mark(*mark) for mark in json.loads(team.led(path.read_bytes))]
