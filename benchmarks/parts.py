"""Time what the table of workloads leaves out, at a usual size and at ten times it.

    python benchmarks/parts.py [PART...]

Each part takes a size and a folder, sets itself up, and returns the work to time. Keep the machine idle.
"""

import json
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import drillyard
from drillyard.data.conversations import read_corpus
from drillyard.data.rows import read_task_rows
from drillyard.data.sources import find_sources
from drillyard.learners.memory import Memory
from drillyard.options import Options
from drillyard.records import Episode, Reply, Task, Turn
from drillyard.runs import checkpoints
from drillyard.runs.folder import Run
from drillyard.sandbox.shell import Limits, Shell
from drillyard.sandbox.trial import find_backend

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import serving
from toys import GUESS

RNG, OPEN = random.Random(0), ExitStack()


def text(words):
    return " ".join(f"w{number}" for number in RNG.choices(range(3000), k=words))


def episodes(count):
    turns = (tuple(Turn(Reply(text(8)), text(20), {"reward": 1.0}) for _ in range(3)) for _ in range(count))
    return [Episode(Task(seed), text(40), text(20), turns=own, outcome="solved") for seed, own in enumerate(turns)]


def expert(env, size, folder):
    return lambda: drillyard.evaluate(env, "expert", episodes=size)


def grading(size, folder):
    def work():
        env = drillyard.make("code")
        for _ in range(size):
            env.reset(Task(0, id="easy-1"))
            assert env.step(f"def sum_of_squares(xs):\n    return sum(x * x for x in xs)  # {RNG.random()}").solved

    return work


def commands(size, folder):
    shell = OPEN.enter_context(Shell(Limits(), find_backend(False)))
    return lambda: [shell.run("true") for _ in range(size)]


def rows(for_sft, size, folder):
    answer, file = text(12), folder / "rows.jsonl"
    file.write_text("".join(json.dumps({"prompt": f"{n} {answer}", "completion": answer}) + "\n" for n in range(size)))
    if for_sft:
        return lambda: read_corpus(find_sources(str(file), None, None), {}, None)
    return lambda: read_task_rows(Options(data=str(file)), prompts=True, validates=False)


def store(size, folder):
    def work():
        for step in range(size // len(batch)):
            kept.add("reward", step, batch)
        return list(kept.read(kept.entries()))

    kept, batch = Run.create(folder, "train", {}).store(), episodes(50)
    return work


def recall(size, folder):
    memory, asked = Memory([], 3, 4096).after(episodes(size), size), episodes(500)
    return lambda: list(map(memory.recall, asked))


def checkpoint(size, folder):
    tensors = {str(number): torch.randn(size // 1680) for number in range(1680)}
    return lambda: (
        checkpoints.save(folder, checkpoints.Checkpoint(1, {}, {"all": tensors}), 1),
        checkpoints.latest(folder),
    )


def serve(size, folder):
    url = OPEN.enter_context(serving(GUESS))
    return lambda: drillyard.evaluate(url, "random", episodes=size)


def fit(size, folder):
    data = torch.randn(size, 64), torch.randint(10, (size,))
    return lambda: drillyard.fit(torch.nn.Linear(64, 10), data, epochs=1, log_every=0)


PARTS = {
    "devops": (partial(expert, "devops"), 50, "expert episodes"),
    "detective": (partial(expert, "detective"), 200, "expert episodes"),
    "code": (partial(expert, "code"), 10, "expert episodes"),
    "grading": (grading, 20, "answers"),
    "sandbox": (commands, 100, "commands"),
    "conversations": (partial(rows, True), 100_000, "rows read"),
    "prompts": (partial(rows, False), 100_000, "rows read"),
    "store": (store, 3000, "episodes written and read"),
    "memory": (recall, 200, "episodes, recalled from 500 times"),
    "checkpoint": (checkpoint, 20_000_000, "numbers saved and loaded"),
    "serve": (serve, 100, "episodes of Guess"),
    "fit": (fit, 10_000, "rows of a linear model"),
}


def seconds(part, size):
    with tempfile.TemporaryDirectory() as folder, OPEN:
        work = part(size, Path(folder))
        started = time.perf_counter()
        work()
        return time.perf_counter() - started


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it stops the server, and a background job ignores it
    print("| Part | Size | Seconds | At ten times the size |\n|---|---|---|---|")
    for name in sys.argv[1:] or PARTS:
        part, size, unit = PARTS[name]
        seconds(part, size // 10)  # the imports
        print(f"| {name} | {size:,} {unit} | {seconds(part, size):.2f} | {seconds(part, 10 * size):.2f} |", flush=True)
