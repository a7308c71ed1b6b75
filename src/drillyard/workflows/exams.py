"""A run's plays of held-out tasks, and the verdict that they give."""

import statistics
from dataclasses import replace

from drillyard import team
from drillyard.errors import InputError
from drillyard.options import TrainOptions
from drillyard.records import Episode, Split
from drillyard.rollout.loop import Watcher
from drillyard.runs.manner import Manner
from drillyard.verdict.evaluation import Figures, gain, outage, progress, summarize
from drillyard.views.curves import write_curves
from drillyard.views.transcript import write_transcripts
from drillyard.workflows.ending import conclude
from drillyard.workflows.journal import Journal
from drillyard.workflows.learner import Learner
from drillyard.workflows.players import with_players
from drillyard.workflows.setup import Setting


class Exams:
    def __init__(self, setting: Setting, options: TrainOptions, journal: Journal, learner: Learner) -> None:
        self.setting, self.options, self.journal, self.learner = setting, options, journal, learner
        self._arena = setting.arena
        if learner.start:  # against a rival that improves in step with it, no gain would show
            selves = {name: choice for name, choice in options.player.items() if choice == "self"}
            own = options.model_copy(update={"player": selves})
            rivals = with_players(setting, own, learner.model, learner.start).arena.players
            self._arena = replace(setting.arena, players={**setting.arena.players, **rivals})

    def validate(self, learned: Figures) -> tuple[float, Figures]:
        """The tasks are never the verdict's, even on the same split."""
        episodes = self._play("validation", f"{self.options.seed}/choice", lambda episode: None)
        self.journal.keep("validation", self.journal.step + 1, episodes)
        whole = summarize(episodes, self.setting.knows_success)
        figures = {key: whole[key] for key in ("success", "reward")}
        learned["signs"] = {"validation": {"levels": whole["levels"]}}
        self.learner.watch.lap("validation")
        return figures["success" if self.setting.knows_success else "reward"], figures

    def evaluate(self, phase: str, pattern: bool = True) -> list[Episode]:
        """On the same held-out tasks every time. A resumed run finds earlier evaluations in the store."""
        options, step = self.options, {"before": 0, "warm": self.journal.warm}.get(phase, self.journal.step)
        if not options.eval_episodes:
            return []
        if not (episodes := team.led(lambda: self.journal.store.get(phase, step))):
            if step != self.journal.step:
                raise InputError(f"The '{phase}' evaluation is missing from the episode store. Restore the store.")
            watch = self.journal.terminal.evaluating(phase, options.eval_episodes)
            episodes = self._play(options.split, str(options.seed), watch, pattern)
            self.journal.keep(phase, step, episodes)
            self.learner.watch.lap("evaluation")
        self.journal.terminal.evaluation(phase, summarize(episodes, self.setting.knows_success))
        return episodes

    def _play(self, split: Split, seed: str, watch: Watcher, pattern: bool = True) -> list[Episode]:
        """Greedy play. A reward that changes with the step is taken at the last one, so that evaluations compare."""
        self.setting.tell_grader(self.journal.total, self.journal.total, 0)
        tasks = self.setting.tasks(self.options.eval_episodes, split, seed)
        self.learner.rest()  # what is cached changes the batches, and so the rounding
        episodes = self._arena.play(tasks, self.learner.greedy(pattern), seed, watch)
        self.learner.rest()
        if error := outage(episodes):
            raise error
        return episodes

    def conclude(self, plays: dict[str, list[Episode]]) -> Figures:
        """`plays` are the evaluations, by phase."""
        run, store, wanted = self.journal.run, self.journal.store, self.options.transcripts
        trained = [entry for entry in store.entries() if entry.phase == "reward"]
        report = self._report(plays) | {"training": progress(trained, self.setting.knows_success)}
        write_curves(run.path, report, self.journal.ledger.lines, [entry.reward for entry in trained])
        found = [entry for entry in trained if entry.number in wanted]
        episodes = {entry.number: episode for entry, episode in zip(found, store.read(found), strict=True)}
        write_transcripts(run.path, {number: episodes.get(number) for number in wanted})
        return conclude(run, report, Manner.of(run, store), store)

    def _report(self, plays: dict[str, list[Episode]]) -> Figures:
        setting, journal, ledger, knows = self.setting, self.journal, self.journal.ledger, self.setting.knows_success
        evaluations = {phase: summarize(episodes, knows) for phase, episodes in plays.items() if episodes}
        seconds = [line["seconds"] for line in ledger.lines if line["phase"] == "reward"]
        report: Figures = {"run": str(journal.run.path), "env": setting.arena.recipe.name, "model": self.options.model}
        report |= {"notices": [notice]} if (notice := setting.arena.rules.notice) else {}
        if rows := setting.rows:
            report["rows"] = {split: len(own) for split, own in rows.splits.items()}
            report["epochs"] = setting.epochs(journal.drawn())
        return (
            report
            | {"split": self.options.split, "warm_start": journal.warm, "steps": journal.step - journal.warm}
            | {"before": None, "after": None, "gain": None}
            | evaluations
            | ({"gain": gain(plays["before"], plays["after"], knows)} if evaluations else {})
            | ({"gain_after_warm": gain(plays["warm"], plays["after"], knows)} if "warm" in evaluations else {})
            | {"seconds_per_step": statistics.median(seconds) if seconds else None, "stopped_by": journal.stopped_by()}
            | {"alerts": journal.find_alerts(evaluations.get("after"))}
            | ledger.summary()
        )
