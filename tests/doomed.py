"""A short run of each kind, for a process of its own that is to be killed."""

import os
import signal
import sys

import torch

import drillyard

PLAY = {"warm_start": 2, "warm_episodes": 3, "steps": 4, "tasks_per_step": 2, "group_size": 3, "eval_episodes": 4}
KINDS = {
    "grpo": PLAY | {"lora_rank": 2, "eval_every": 2},
    "ppo": PLAY | {"lora_rank": 2, "algorithm": "ppo"},
    "memory": PLAY | {"algorithm": "memory"},
    "sft": {"steps": 8, "batch_size": 4, "lora_rank": 2, "lora_dropout": 0.1, "eval_every": 3},
    "fit": {"epochs": 6, "seed": 0},
}


def work(kind, model, out, counter, last=None):
    """Start or go on. It is killed at the `last` of its dealings with the run folder's files."""

    def hook(event, arguments):
        if event.startswith(("open", "os.", "sqlite3.connect")) and arguments and str(out) in str(arguments[0]):
            counter.value += 1
            if counter.value == last:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    torch.set_num_threads(1)
    options = KINDS[kind] | {"out": out, "save_every": 2, "learning_rate": 0.01}
    try:
        if kind == "fit":
            torch.manual_seed(0)
            module = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Dropout(0.2), torch.nn.Linear(300, 2))
            drillyard.fit(module, (torch.randn(99, 4), torch.randint(2, (99,))), resume=True, **options)
        elif (out / "run.json").exists():
            drillyard.resume(out)
        elif kind == "sft":
            drillyard.sft(f"{model}-rows.jsonl", model=model, **options)
        else:
            drillyard.train("toys:Echo", model=model, **options)
    except (drillyard.DrillyardError, OSError) as error:  # which the command line puts into a line
        sys.exit(3 if any(words in str(error).lower() for words in ("no space", "disk")) else error)
