"""Every algorithm from one warm start, for the same steps, on the same validation tasks.

python benchmarks/algorithms.py [--env devops] [--warm-start 6] [--steps 8] [--episodes 60] [--seed 0] [NAME...]
"""

import argparse
import tempfile
from pathlib import Path

import drillyard
from drillyard.learners.algorithms import ALGORITHMS
from drillyard.views.words import evaluation


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[name for name in ALGORITHMS if name != "memory"])
    parser.add_argument("--env", default="devops")
    for flag, default in {"--warm-start": 6, "--steps": 8, "--episodes": 60, "--seed": 0}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    shared = {"env": given.env, "seed": given.seed, "level": 1, "split": "validation"}

    def measure(out, **options):
        report = drillyard.train(**shared, eval_episodes=0, out=out, **options)
        figures = drillyard.evaluate(**shared, policy=out, episodes=given.episodes)
        return f"{evaluation(figures)}, {report['training']['episodes']} training episodes"

    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "start")
        print(f"{'start':<10}", measure(start, warm_start=given.warm_start, steps=0), flush=True)
        for name in given.names:
            options = {"model": start, "algorithm": name, "warm_start": 0, "steps": given.steps}
            print(f"{name:<10}", measure(Path(folder, name), **options, tasks_per_step=6, group_size=4), flush=True)


if __name__ == "__main__":
    main()
