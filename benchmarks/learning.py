"""The long learning runs, through the command line, each with its time and peak memory.

    python benchmarks/learning.py [--seeds 0 1 2] [--keep FOLDER] [RUN...]

It fails where a run learns less than it should. Time and memory are reported and not judged.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import drillyard
from drillyard.envs.code.answers import EDIT
from drillyard.runs.folder import Run
from drillyard.verdict.evaluation import gain
from drillyard.views.words import evaluation, summary

EXAMPLES = Path(__file__).parents[1] / "examples"


def first_level(figures):
    return figures["levels"]["1"]["success"]


def devops(report):
    return {
        "level 1 at 90%": first_level(report["after"]) >= 0.9,
        "all levels at 70%": report["after"]["success"] >= 0.7,
        "within 10 points without the pattern": report["without_pattern"]["success"]
        >= report["after"]["success"] - 0.1,
        "a gain from the reward steps": report["gain_after_warm"]["interval"][0] > 0,
    }


def rewards_alone(report):
    return {"50 points on level 1": first_level(report["after"]) - first_level(report["before"]) >= 0.5}


def gains(report):
    return {"a gain": report["gain"]["interval"][0] > 0}


def detective(report):
    return {"85% correct": report["after"]["success"] >= 0.85}


def code(report):
    """Against a model that has had just enough imitation to answer in the format, on three bugs of each program."""
    out, plays = Path(report["run"]), {}
    drillyard.train("code", warm_start=6, steps=0, eval_episodes=0, out=out / "format")
    for name, policy in {"format": out / "format", "trained": out}.items():
        sizes = {"level": 1, "episodes": 90, "max_new_tokens": 48, "parallel": 24}
        figures = drillyard.evaluate("code", policy, **sizes, out=out / f"easy-{name}")
        plays[name] = Run(out / f"easy-{name}").store().get("eval", 0)
        replies = [turn.reply.text for episode in plays[name] for turn in episode.turns]
        print(f"{name}: {evaluation(figures)}; {sum(map(bool, map(EDIT.match, replies)))} of {len(replies)} are edits")
    print(change := gain(plays["format"], plays["trained"], knows_success=True))
    return {"30 points on easy programs": change["success"] >= 0.3}


RUNS = {
    "detective": (["detective"], detective),
    "code": (["code"], code),
    "devops": (["devops"], devops),
    "rewards-alone": (["devops", "--warm-start=0"], rewards_alone),
    "guess": ([f"{EXAMPLES}/guess.py:Guess"], gains),
    "sql": ([f"{EXAMPLES}/sql.py:Sql", f"--data={EXAMPLES}/sql.jsonl"], gains),
    "support": ([f"{EXAMPLES}/support.py:Support"], gains),
    "nim": ([f"{EXAMPLES}/nim.py:Nim"], gains),
}


def run(name, seed, folder):
    """Returns the targets that were missed."""
    (arguments, targets), out = RUNS[name], Path(folder, f"{name}-{seed}")
    started = time.perf_counter()
    command = [sys.executable, "-m", "drillyard", "train", *arguments, f"--seed={seed}", f"--out={out}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        progress = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(progress)
    print(f"\n{name}, seed {seed}: {time.perf_counter() - started:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")
    report = json.loads((out / "report.json").read_text())
    print(*summary(report), sep="\n", flush=True)
    return [f"{name}, seed {seed}: {target}" for target, held in targets(report).items() if not held]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", help="a folder to keep the runs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or scratch
        missed = [miss for name in arguments.runs for seed in arguments.seeds for miss in run(name, seed, folder)]
    if missed:
        raise SystemExit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
