"""One GRPO step on shared prompts, in drillyard and in TRL.

    python benchmarks/group.py [--steps 2] [--peers bfloat16:4 float32:8]

Each side runs in a process of its own, one after the other, so that peak memory is its own. Keep the machine idle.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from transformers import AutoTokenizer, TrainerCallback

import drillyard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS, GROUP, ANSWER, RANK, RATE = 4, 8, 24, 16, 1e-5
SYSTEM_WORDS, TASK_WORDS = 132, 105  # with the template, 140 shared tokens of 250


@cache
def vocabulary():
    """Words of one token each."""
    tokens = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    return sorted(
        token[1:]
        for token, id in tokens.items()
        if id < 5000 and token[0] == "Ġ" and token[1:].isalpha() and token[1:].isascii()
    )


def text(seed, words):
    return " ".join(random.Random(seed).choices(vocabulary(), k=words))


def conversation(seed):
    return [
        {"role": "system", "content": text("system", SYSTEM_WORDS)},
        {"role": "user", "content": text(seed, TASK_WORDS)},
    ]


class Lottery(drillyard.Env):
    def reset(self, task):
        self.system, prompt = (message["content"] for message in conversation(task.seed))
        return prompt

    def step(self, action):
        return drillyard.Step("", random.random(), done=True)


def run_drillyard(steps, folder):
    vocabulary()
    sizes = {"tasks_per_step": TASKS, "group_size": GROUP, "min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
    drillyard.train(
        Lottery, model=MODEL, steps=steps, lora_rank=RANK, learning_rate=RATE, eval_episodes=0, out=folder, **sizes
    )
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [line["seconds"] for line in lines], [line["tokens"] for line in lines]


def run_trl(steps, folder, precision, batch):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    seconds, tokens = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.started)

    def reward(completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,  # autocast; the weights' own type is set below
        model_init_kwargs={"dtype": precision},
        gradient_checkpointing=False,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=TASKS * GROUP // batch,
        num_generations=GROUP,
        max_completion_length=ANSWER,
        generation_kwargs={"min_new_tokens": ANSWER},
        beta=0.0,
        learning_rate=RATE,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"prompt": conversation(seed)} for seed in range(TASKS * steps)])
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(MODEL, reward, config, train_dataset=rows, peft_config=lora, callbacks=[Clock()]).train()
    return seconds, tokens


def measure(side, steps):
    """The median of `steps` whole steps after one to warm up."""
    with tempfile.TemporaryDirectory() as folder:
        if side == "drillyard":
            seconds, tokens = run_drillyard(steps + 1, folder)
        else:
            precision, batch = side.split(":")
            seconds, tokens = run_trl(steps + 1, folder, precision, int(batch))
    if set(tokens) != {TASKS * GROUP * ANSWER}:
        raise SystemExit(f"{side} did other work than was asked: {tokens} answer tokens in its steps")
    return {"seconds": statistics.median(seconds[1:]), "gigabytes": resource.getrusage(0).ru_maxrss * 1024 / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2)
    peers = ["bfloat16:2", "bfloat16:8", "float32:4"]
    parser.add_argument("--peers", nargs="*", default=peers, help="TRL's settings, each as PRECISION:BATCH")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure(arguments.side, arguments.steps)))
        return

    first, second = (
        AutoTokenizer.from_pretrained(MODEL).apply_chat_template(conversation(seed), add_generation_prompt=True)[
            "input_ids"
        ]
        for seed in (0, 1)
    )
    shared = next(index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    print(f"{TASKS} prompts of {len(first)} tokens, {shared} shared, x {GROUP} answers of {ANSWER} tokens")
    results = {}
    for side in ["drillyard", *arguments.peers]:
        command = [sys.executable, __file__, f"--side={side}", f"--steps={arguments.steps}"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(process.stderr)
        result = results[side] = json.loads(process.stdout.splitlines()[-1])
        label = side if side == "drillyard" else f"TRL {side}"
        print(f"{label:<16} {result['seconds']:6.2f} s a step  {result['gigabytes']:5.2f} GB", flush=True)
    ours = results.pop("drillyard")
    if results:
        best = min(results.values(), key=lambda result: result["seconds"])
        speed, memory = best["seconds"] / ours["seconds"], ours["gigabytes"] / best["gigabytes"]
        print(f"{speed:.1f} times as fast as TRL's fastest setting, in {memory:.0%} of its memory")


if __name__ == "__main__":
    main()
