"""Supervised steps of 16 rows, in drillyard and in TRL, with the loss on the answers.

    python benchmarks/roles.py DATA [--steps 8] [--seed 0] [--peers bfloat16:4 float32:16:packed]

DATA has rows with a prompt and an answer. Both sides get the same rows in each step. Keep the machine idle.
"""

from functools import partial

from sides import MODEL, RANK, RATE, Clock, compare, metrics, parser_for, trl_settings

import drillyard
from drillyard.data.conversations import read_corpus
from drillyard.data.partition import epoch_order, quotas
from drillyard.data.sources import find_sources

ROWS = 16


def run_drillyard(data, seed, steps, folder):
    sizes = {"steps": steps, "batch_size": ROWS, "lora_rank": RANK, "learning_rate": RATE}
    if drillyard.sft(data, model=MODEL, seed=seed, held_out=0, out=folder, **sizes)["data"]["dropped"]:
        raise SystemExit("drillyard dropped rows, so TRL would get other batches. Take them out of the data.")
    return [line["seconds"] for line in metrics(folder)], sum(line["targets"] for line in metrics(folder))


def run_trl(data, seed, steps, folder, precision, batch, packed=None):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = read_corpus(find_sources(data, None, None), {}, None).rows
    rows = epoch_order(rows, quotas(rows, False, None), seed, 0)[: ROWS * steps]
    pairs = [{"prompt": list(row.messages[:-1]), "completion": list(row.messages[-1:])} for row in rows]
    (settings, lora), clock = trl_settings(folder, steps, precision), Clock()
    config = SFTConfig(
        **settings,
        per_device_train_batch_size=int(batch),
        gradient_accumulation_steps=ROWS // int(batch),
        train_sampling_strategy="sequential",
        padding_free=bool(packed),
        max_length=None,
    )
    trainer = SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(pairs), peft_config=lora, callbacks=[clock])
    tokens = int((trainer.data_collator(list(trainer.train_dataset))["labels"] != -100).sum())
    trainer.train()
    return clock.seconds, tokens


if __name__ == "__main__":
    parser = parser_for(__doc__, 8, ["float32:2", "float32:4:packed", "bfloat16:4:packed"])
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    compare(arguments, *(partial(run, arguments.data, arguments.seed) for run in (run_drillyard, run_trl)))
