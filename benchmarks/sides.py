"""Timing drillyard beside TRL. Each side runs alone, in a process of its own, so that peak memory is its own."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

MODEL, RANK, RATE = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), 16, 1e-5
GPU = torch.cuda.is_available()


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        if GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def trl_settings(folder, steps, precision):
    """What TRL's trainers share: a config's keywords, and the adapter."""
    from peft import LoraConfig

    settings = {
        "output_dir": folder,
        "use_cpu": not GPU,
        "bf16": False,  # autocast; the weights' own type is set below
        "model_init_kwargs": {"dtype": precision},
        "gradient_checkpointing": False,
        "learning_rate": RATE,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return settings, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def parser_for(doc, steps, peers):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--peers", nargs="*", default=peers, help="TRL's settings, each as PRECISION:BATCH")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    return parser


def compare(arguments, ours, theirs):
    """Both sides take the steps and a folder, and return each step's seconds and their count of trained tokens.

    A side's figure is the median of its whole steps after one to warm up.
    """
    if arguments.side:
        with tempfile.TemporaryDirectory() as folder:
            run, setting = (ours, []) if arguments.side == "drillyard" else (theirs, arguments.side.split(":"))
            seconds, tokens = run(arguments.steps + 1, folder, *setting)
        peak = torch.cuda.max_memory_allocated() if GPU else resource.getrusage(0).ru_maxrss * 1024
        print(json.dumps([statistics.median(seconds[1:]), peak / 1e9, tokens]))
        return
    results = []
    for side in ["drillyard", *arguments.peers]:
        process = subprocess.run([sys.executable, *sys.argv, f"--side={side}"], capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(process.stderr)
        seconds, gigabytes, tokens = json.loads(process.stdout.splitlines()[-1])
        results.append((seconds, gigabytes, tokens))
        label = side if side == "drillyard" else f"TRL {side}"
        print(f"{label:<24} {seconds:6.2f} s a step  {gigabytes:5.2f} GB  {tokens} trained tokens", flush=True)
        if abs(tokens / results[0][2] - 1) > 0.05:
            raise SystemExit("The sides did not do the same work.")
    if arguments.peers:
        ours, best = results[0], min(results[1:])
        print(f"{best[0] / ours[0]:.1f} times as fast as TRL at its fastest, in {ours[1] / best[1]:.0%} of its memory")
