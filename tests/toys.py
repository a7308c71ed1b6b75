"""Small environments."""

import json
import os
import signal
from pathlib import Path

from drillyard import Env, Step, Task
from drillyard.envs.loading import Recipe
from drillyard.records import Reply
from drillyard.rollout.loop import Arena

ROOT = Path(__file__).parents[1]
GUESS = f"{ROOT}/examples/guess.py:Guess"


class Echo(Env):
    """Say the digit that is shown. Level 2 asks twice."""

    system = "Say the digit."
    action_pattern = "[1-3]"
    max_turns = 3
    levels = 2

    def __init__(self, prize=1.0, api_key=None):
        self.prize = prize

    def reset(self, task):
        self.left = [str(task.rng.randint(1, 3)) for _ in range(task.level)]
        self.kind = f"digit {self.left[0]}"
        return self.left[0]

    def step(self, action):
        if action == self.left[0]:
            self.left.pop(0)
        if self.left:
            return Step(self.left[0], {"cost": -0.1})
        return Step("Right.", {"prize": self.prize}, done=True, solved=True)

    def expert(self):
        return self.left[0]


class Doomed(Echo):
    """Signals its own process at the reset that DOOM names, as in `40:SIGKILL`."""

    resets = 0

    def reset(self, task):
        Doomed.resets += 1
        count, _, name = os.environ.get("DOOM", "0:").partition(":")
        if Doomed.resets == int(count):
            os.kill(os.getpid(), getattr(signal, name))
        return super().reset(task)


def arena(cls, parallel=128, timeout=60, **options):
    return Arena(Recipe(cls.__name__, cls, options), parallel, timeout)


def saying(*actions):
    """A policy that gives these actions in turn."""
    return lambda views: [Reply(actions[len(view.episode.turns) % len(actions)]) for view in views]


def play_one(cls, *actions, **options):
    return arena(cls, **options).play([Task(0)], saying(*actions), "")[0]


def untimed(run):
    """A run's metrics and report, without what differs between two equal runs."""
    costs = dict.fromkeys(["run", "seconds", "seconds_per_step", "time", "peak_gigabytes", "throughput"])
    lines = [json.loads(line) | costs for line in (run / "metrics.jsonl").read_text().splitlines()]
    return lines, json.loads((run / "report.json").read_text()) | costs


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def role_rows(answers=(("ops", "yes"), ("coder", "no")), prompts=20):
    """Every agent is asked the same, and has an answer of its own."""
    return [
        {"agent": agent, "instruction": f"Say the word {number}", "response": answer}
        for number in range(prompts)
        for agent, answer in answers
    ]
