"""Train devops in one process, seed after seed, and show what that process holds as time goes by.

python benchmarks/soak.py [MINUTES]
"""

import itertools
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from learning import devops

import drillyard
from drillyard.views.words import summary

WINDOW = 300  # seconds


def held():
    own = psutil.Process()
    counts = {"MB": own.memory_info().rss // 10**6, "files": own.num_fds(), "threads": own.num_threads()}
    temporary = list(Path(tempfile.tempdir).glob("*"))
    return counts | {"processes": len(own.children(recursive=True)), "temporary": len(temporary)}


def watch():
    for window in itertools.count(1):
        samples = [time.sleep(1) or held() for _ in range(WINDOW)]
        spans = {key: (min(each[key] for each in samples), max(each[key] for each in samples)) for key in samples[0]}
        print(f"least and most up to minute {window * WINDOW // 60}: {spans}", flush=True)


if __name__ == "__main__":
    end = time.monotonic() + 60 * float(sys.argv[1] if sys.argv[1:] else 30)
    with tempfile.TemporaryDirectory() as runs, tempfile.TemporaryDirectory() as tempfile.tempdir:
        threading.Thread(target=watch, daemon=True).start()
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(1)):
            report = drillyard.train("devops", seed=seed, out=f"{runs}/{seed}", log_every=0)
            print(f"seed {seed}", *summary(report), devops(report), f"afterwards: {held()}", sep="\n", flush=True)
