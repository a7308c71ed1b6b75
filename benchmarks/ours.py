"""drillyard's side of each workload, through its public interface.

A side takes a shape, a number of steps and a folder. It returns each step's seconds, and the tokens of its answers.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from shapes import RANK, RATE, lottery, vocabulary

import drillyard

ROWS = 16


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def without(technique):
    """Switch one technique off, to see what it contributes. Returns options that do so."""
    from drillyard.model import heap, kernels, stack, tape

    if technique == "the tape":
        tape.Recorder.start = lambda self, forest, capacity, _: tape.Cache(capacity)
    elif technique == "the stack":
        stack.Stack.serves = lambda _: False
    elif technique == "the stack and oneDNN":
        kernels.has_kernels = lambda _: False
    elif technique == "prepacking":
        kernels.PACK_LIMIT = 0
    elif technique == "the heap":
        heap.LIBC = None
    return {"precision": "float32"} if technique == "bfloat16" else {}


def grpo(shape, steps, folder, technique=None):
    vocabulary(shape.model)
    options = {"model": shape.model, "lora_rank": RANK, "learning_rate": RATE, "eval_episodes": 0} | without(technique)
    options |= {"tasks_per_step": shape.tasks, "group_size": shape.group}
    options |= {"min_new_tokens": shape.answer, "max_new_tokens": shape.answer}
    drillyard.train(lottery(shape), steps=steps, out=folder, **options)
    return [line["seconds"] for line in metrics(folder)], sum(line["tokens"] for line in metrics(folder))


def evaluate(shape, steps, folder):
    """From the first observation to the last action, so that no side's loading counts."""
    from transformers import AutoTokenizer

    from drillyard.runs.folder import Run

    vocabulary(shape.model)
    env = lottery(shape)
    drillyard.evaluate(env, shape.model, episodes=shape.tasks, max_new_tokens=shape.answer, out=folder)
    replies = [turn.reply for episode in Run(Path(folder)).store().get("eval", 0) for turn in episode.turns]
    encode = AutoTokenizer.from_pretrained(shape.model).encode  # the store keeps no token ids
    return [env.moments[-1] - env.moments[0]], sum(len(encode(each.text)) + (not each.truncated) for each in replies)


def sft(rows, steps, folder):
    sizes = {"steps": steps, "batch_size": ROWS, "lora_rank": RANK, "learning_rate": RATE}
    if drillyard.sft(rows.file, model=rows.model, seed=rows.seed, held_out=0, out=folder, **sizes)["data"]["dropped"]:
        raise SystemExit("drillyard dropped rows, so TRL would get other batches. Take them out of the data.")
    return [line["seconds"] for line in metrics(folder)], sum(line["targets"] for line in metrics(folder))


def digits(width, steps, folder, bare=False):
    """Ten epochs of scikit-learn's digits through three linear layers, by `fit` or by a bare loop."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, seconds, fit = (images / 16).float(), [], drillyard.fit
    for _ in range(steps):
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
        )
        started = time.perf_counter()
        if bare:
            optimizer = torch.optim.Adam(module.parameters())
            for rows in (rows for _ in range(10) for rows in torch.randperm(len(labels)).split(32)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(images[rows]), labels[rows]).backward()
                optimizer.step()
        else:
            fit(module, (images, labels), optimizer="adam", epochs=10)
        seconds.append(time.perf_counter() - started)
    return seconds, int((module(images).argmax(1) == labels).sum())


def command(words, steps, folder):
    """`play` ends at its first prompt, since there is no input."""
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "drillyard", *words], input="", capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        if done.returncode and "\n> " not in done.stderr:
            raise SystemExit(done.stderr)
    return seconds, 0
