"""Time `drillyard report` on a run of 100,000 episodes, made by repeating the steps of a real one.

python benchmarks/report.py RUN
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from drillyard.runs.folder import Run


def enlarge(run, episodes):
    """The run is then one under way."""
    store, lines = run.store(), run.metrics()
    steps = [(line, store.get("reward", line["step"])) for line in lines if line["phase"] == "reward"]
    stored = len(store.entries())
    (run.path / "report.json").unlink()
    for step in range(len(lines) + 1, episodes):
        line, played = steps[step % len(steps)]
        store.add("reward", step, played)
        run.append_metrics(line | {"step": step})
        if (stored := stored + len(played)) >= episodes:
            break
    return stored


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stored = enlarge(run := Run(shutil.copytree(Path(sys.argv[1]), Path(folder, "run"))), 100_000)
        for arguments in (["report"], ["episodes", "--outcome=solved"]):
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "drillyard", *arguments, run.path], check=True, capture_output=True)
            print(f"{arguments[0]}: {time.perf_counter() - started:.1f} s for {stored:,} episodes")
        print(f"The page takes {(run.path / 'report.html').stat().st_size / 1e6:.1f} MB.")
