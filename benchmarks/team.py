"""What the processes of a run send each other, and what a second process gains, on the `group` workload.

    python benchmarks/team.py

Each process has one thread. The bytes are those that cross the loopback interface, so keep the machine idle.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from ours import metrics
from shapes import GROUP


def run(processes, steps):
    """The median step's seconds, and all the bytes that were sent."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *launcher,
        f"--nproc-per-node={processes}",
        "-m",
        "drillyard",
        "train",
        f"{Path(__file__).parent}/shapes.py:Group",
    ]
    command += [
        f"--tasks-per-step={GROUP.tasks}",
        f"--group-size={GROUP.group}",
        f"--steps={steps}",
        "--eval-episodes=0",
    ]
    command += [f"--min-new-tokens={GROUP.answer}", f"--max-new-tokens={GROUP.answer}"]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        subprocess.run([*command, f"--out={folder}"], env=variables, check=True, capture_output=True)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        return statistics.median(line["seconds"] for line in metrics(folder)[1:]), sent


if __name__ == "__main__":
    (alone, _), (together, sent) = run(1, 3), run(2, 4)
    print(
        f"One process takes {alone:.1f} s a step, and two take {together:.1f} s: {alone / together:.2f} times as fast."
    )
    print(f"Each of the two sends {sent / 4 / 2 / 1e6:.1f} MB a step.")
