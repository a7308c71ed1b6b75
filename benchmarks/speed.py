"""Time drillyard and its peers on every workload, or on those named, and print the table.

    python benchmarks/speed.py [WORKLOAD...] [--seed 1] [--roles DATA] [--picture FILE]

Each side runs alone, in a process of its own, so that peak memory is its own. Keep the machine idle.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, NamedTuple

from shapes import GROUP, MODEL, TURNS, Shape

TECHNIQUES = "the tape", "the stack", "the stack and oneDNN", "prepacking", "the heap", "bfloat16"


class Rows(NamedTuple):
    file: str
    seed: int
    model: str = MODEL


class Result(NamedTuple):
    seconds: float
    gigabytes: float
    tokens: int  # of answers, in a step


@dataclass(frozen=True)
class Workload:
    """A side is `module.function:setting:setting`. Of each peer's sides, the fastest counts."""

    shape: Any
    ours: str
    peers: dict[str, list[str]] = field(default_factory=dict)
    steps: tuple[int, int] = (3, 1)  # ours and a peer's, after one to warm up; with 0, that one is timed
    rounds: int = 1  # in which the sides take turns; the median one counts


def workloads(seed, roles, precision, settings):
    def grpo(shape, *batches, steps=(3, 1)):
        sides = [f"peers.grpo:{each}" for each in settings or (f"{precision}:{batch}" for batch in batches)]
        return Workload(shape.varied(seed), "ours.grpo", {"TRL": sides}, steps)

    greedy = {"llama.cpp": [f"peers.llama_cpp:{precision}:16"], "generate": [f"peers.generate:{precision}:25"]}
    supervised = [f"peers.sft:{each}" for each in settings or (f"{precision}:2", f"{precision}:4:packed")]
    switched = {f"without {name}": [f"ours.grpo:{name}"] for name in TECHNIQUES}
    return {
        "group": grpo(GROUP, 2, 4),
        "turns": grpo(TURNS, 2, steps=(1, 0)),
        "unshared": grpo(Shape(8, 2, 40, 0, 128), 4, 8, steps=(2, 1)),
        "reasoning": grpo(Shape(2, 4, 100, 0, 512), 2, steps=(1, 1)),
        "roles": Workload(Rows(roles, seed), "ours.sft", {"TRL": supervised}, (6, 6)),
        "evaluate": Workload(replace(TURNS, tasks=200, group=1).varied(seed), "ours.evaluate", greedy, (0, 0)),
        "360M": grpo(replace(GROUP, model="HuggingFaceTB/SmolLM2-360M-Instruct"), 2, steps=(2, 0)),
        "1.7B": grpo(replace(GROUP, model="HuggingFaceTB/SmolLM2-1.7B-Instruct"), 2, steps=(1, 0)),
        "many": Workload(replace(TURNS, tasks=40).varied(seed), "ours.grpo", steps=(0, 0)),
        "long": Workload(replace(TURNS, tasks=1, turns=60).varied(seed), "ours.grpo", steps=(0, 0)),
        "fit": Workload(512, "ours.digits", {"a bare loop": ["ours.digits:bare"]}, (3, 3), rounds=5),
        "help": Workload(["--help"], "ours.command", steps=(7, 0)),
        "play": Workload(["play", "devops"], "ours.command", steps=(7, 0)),
        "techniques": Workload(GROUP.varied(seed), "ours.grpo", switched, (2, 2)),
    }


def run_side(workload, side, steps):
    name, *settings = side.split(":")
    module, function = name.split(".")
    with tempfile.TemporaryDirectory() as folder:
        seconds, tokens = getattr(import_module(module), function)(workload.shape, steps + 1, folder, *settings)
    elsewhere = function in ("llama_cpp", "command")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if elsewhere else resource.RUSAGE_SELF).ru_maxrss * 1024
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    return Result(statistics.median(seconds[1:] or seconds), peak / 1e9, tokens // len(seconds))


def in_own_process(name, side):
    process = subprocess.run([sys.executable, *sys.argv, "--side", name, side], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    result = Result(*json.loads(process.stdout.splitlines()[-1]))
    print(f"{name}, {side}: {result.seconds:.2f} s, {result.gigabytes:.2f} GB, {result.tokens} tokens", file=sys.stderr)
    return result


def timed(name, workload):
    """The result of each side."""
    sides = [workload.ours, *(side for own in workload.peers.values() for side in own)]
    rounds = [{side: in_own_process(name, side) for side in sides} for _ in range(workload.rounds)]
    return {side: statistics.median_low(results[side] for results in rounds) for side in sides}


def device():
    """Its fastest precision, and its best rate at one of the model's products, in operations a second."""
    import torch

    from drillyard.machine import Stopwatch, best_precision, find_device

    place, rates = find_device("auto"), []
    precision, watch, count = best_precision(place), Stopwatch(place), 1024 if place.type == "cpu" else 65536
    rows, weight = (torch.randn(n, 576, device=place).to(getattr(torch, precision)) for n in (count, 3072))
    output, started = rows @ weight.T, time.perf_counter()
    while (before := watch.lap("")) < started + 1:
        torch.mm(rows, weight.T, out=output)
        rates.append(2 * count * weight.numel() / (watch.lap("") - before))
    return precision, statistics.quantiles(rates)[-1]


def operations(workload):
    """The least that the frozen layers' products need: each distinct token once forward, and once back if it trains."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(workload.shape.model)
    width, keys = config.hidden_size, config.num_key_value_heads * config.head_dim
    layers = config.num_hidden_layers * width * (2 * width + 2 * keys + 3 * config.intermediate_size)
    nodes, targets = workload.shape.distinct()
    return 2 * (nodes * layers + targets * width * config.vocab_size) * (1 + (workload.ours == "ours.grpo"))


def draw(ratios, file):
    from matplotlib.figure import Figure

    axes = (figure := Figure((7, 0.6 + 0.32 * len(ratios)), layout="constrained")).subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2a6fb0"), fmt="%.1f", padding=3)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set(xlabel="Times as fast as the peer", ylim=(len(ratios) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads(0, "", "", ())))
    parser.add_argument("--seed", type=int, default=1, help="varies the lengths; 0 is the shapes that were tuned on")
    parser.add_argument("--roles", help="a file of prompts and answers, for the workload roles")
    parser.add_argument("--steps", type=int, help="timed steps of each side")
    parser.add_argument("--settings", nargs="+", default=(), help="TRL's, each as PRECISION:BATCH")
    parser.add_argument("--picture", help="draw the ratios into this file")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        workload = workloads(arguments.seed, arguments.roles, "", ())[arguments.side[0]]
        steps = workload.steps[arguments.side[1] != workload.ours]
        print(json.dumps(run_side(workload, arguments.side[1], arguments.steps or steps)))
        return

    precision, rate = device()
    known, ratios = workloads(arguments.seed, arguments.roles, precision, arguments.settings), {}
    if not set(names := arguments.names or list(known)) <= known.keys():
        parser.error(f"The workloads are {', '.join(known)}.")
    if "roles" in names and not arguments.roles:
        parser.error("The workload roles needs --roles DATA.")
    if "evaluate" in names and not shutil.which("llama-server"):
        parser.error("The workload evaluate needs llama.cpp's llama-server on the path.")
    print(f"The matrix rate is {rate / 1e9:.0f} GFLOPS in {precision}.\n")
    print(
        "| Workload | Seconds | GB | Share of the matrix rate | Peer | Its seconds | Its GB | Ratio |\n"
        + "|---" * 8
        + "|"
    )
    for name in names:
        results = timed(name, workload := known[name])
        ours = results[workload.ours]
        share = f"{operations(workload) / ours.seconds / rate:.0%}" if isinstance(workload.shape, Shape) else ""
        start = f"| `{name}` | {ours.seconds:.2f} | {ours.gigabytes:.2f} | {share} |"
        for peer, sides in workload.peers.items():
            best = min(results[side] for side in sides)
            if abs(best.tokens / ours.tokens - 1) > 0.05:
                raise SystemExit(f"The sides did not do the same work: {ours.tokens} tokens, and {best.tokens}.")
            ratio = best.seconds / ours.seconds
            ratios |= {f"{name}, beside {peer}": ratio} if name != "techniques" else {}
            print(f"{start} {peer} | {best.seconds:.2f} | {best.gigabytes:.2f} | {ratio:.2f} |", flush=True)
        if not workload.peers:
            print(f"{start} | | | |", flush=True)
        if arguments.picture and ratios:
            draw(ratios, arguments.picture)


if __name__ == "__main__":
    main()
