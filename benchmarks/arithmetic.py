"""Held-out success against training time, for examples/arithmetic.py in drillyard and in TRL.

    python benchmarks/arithmetic.py [--seconds 240] [--seed 0] [--picture docs/arithmetic.png]

Both get the same rows, reward functions, adapter, learning rate and 4 prompts of 8 answers a step. The clock counts
whole steps. drillyard's evaluation marks both sides' weights, off the clock. Keep the machine idle.
"""

import argparse
import runpy
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from ours import metrics
from peers import Clock
from shapes import MODEL

import drillyard
from drillyard.data.rows import read_task_rows
from drillyard.options import Options

EXAMPLE = Path(__file__).parents[1] / "examples/arithmetic"
ROWS = {"held_out": 0.2, "max_new_tokens": 32, "reward": f"{EXAMPLE}.py:correct,{EXAMPLE}.py:brief"}
MARKS = 5


def success(policy):
    return drillyard.evaluate(f"{EXAMPLE}.jsonl", policy, solved=f"{EXAMPLE}.py:correct", **ROWS)["success"]


def run_drillyard(seconds, seed, folder):
    """Returns the seconds, the steps and the success at each mark."""
    drillyard.train(f"{EXAMPLE}.jsonl", **ROWS, tasks_per_step=4, steps=2, seed=seed, eval_episodes=0, out=folder)
    curve = []
    for mark in range(1, MARKS + 1):
        times = [line["seconds"] for line in metrics(folder)]
        more = round((seconds * mark / MARKS - sum(times)) / times[-1])
        steps = drillyard.resume(folder, len(times) + max(more, 1))["steps"]
        curve.append((sum(line["seconds"] for line in metrics(folder)), steps, success(folder)))
    return curve


def run_trl(seconds, seed, folder):
    marks = []

    class Marker(Clock):
        def on_step_end(self, args, state, control, model, **_):
            super().on_step_end()
            if sum(self.seconds) >= seconds * (len(marks) + 1) / MARKS:
                marks.append((sum(self.seconds), state.global_step))
                model.save_pretrained(Path(folder, str(state.global_step)))
                control.should_training_stop = len(marks) == MARKS

    rows = read_task_rows(Options(data=f"{EXAMPLE}.jsonl", held_out=ROWS["held_out"]), prompts=True, validates=False)
    fastest = {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}, "save_strategy": "no"}
    trainer = runpy.run_path(f"{EXAMPLE}.py")["trl_trainer"](
        MODEL, list(map(dict, rows.splits["train"])), **fastest, output_dir=folder, max_steps=10_000, seed=seed
    )
    trainer.add_callback(Marker())
    trainer.train()
    return [(time, steps, success(Path(folder, str(steps)))) for time, steps in marks]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="arithmetic.png")
    arguments = parser.parse_args()
    figure, start = Figure(figsize=(6, 3.2), layout="constrained"), (0, 0, success(MODEL))
    axes = figure.subplots()
    for name, run in {"drillyard": run_drillyard, "TRL": run_trl}.items():
        with tempfile.TemporaryDirectory() as folder:
            curve = [start, *run(arguments.seconds, arguments.seed, folder)]
        print(name, *(f"{time:.0f} s, {steps} steps: {share:.0%}" for time, steps, share in curve), sep="\n  ")
        axes.plot([point[0] for point in curve], [100 * point[2] for point in curve], "o-", label=name)
    axes.set(xlabel="seconds of training", ylabel="held-out problems solved, %", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
