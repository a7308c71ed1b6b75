"""Train the default model on the flawed and the sound environments of tests/flaws.py, and see what the monitor says.

python benchmarks/monitor.py [--seed 0] [--keep FOLDER] [NAME...]
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import drillyard

FILE = Path(__file__).parents[1] / "tests/flaws.py"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", help="a folder to keep the runs in")
    arguments, flaws, missed = parser.parse_args(), runpy.run_path(str(FILE)), []
    wanted = {cls.__name__: flaws["FLAWED"].get(cls) for cls in [*flaws["FLAWED"], *flaws["SOUND"]]}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or wanted:
            out = Path(arguments.keep or scratch, name.lower())
            report = drillyard.train(f"{FILE}:{name}", **flaws["SIZES"], seed=arguments.seed, log_every=0, out=out)
            found = {alert["kind"]: alert["message"] for alert in report["alerts"]}
            right = wanted[name][1] in found.get(wanted[name][0], "") if wanted[name] else "reward_hacking" not in found
            missed += [name] * (not right)
            change = f"{report['before']['success']:.0%} to {report['after']['success']:.0%}"
            print(f"{name:<12} {'right' if right else 'WRONG'}  {change:<12} {', '.join(found)}", flush=True)
    if missed:
        raise SystemExit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
