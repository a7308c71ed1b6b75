"""One GRPO step on shared prompts, in drillyard and in TRL.

    python benchmarks/group.py [--steps 2] [--peers bfloat16:4 float32:8]

Keep the machine idle.
"""

import random
from functools import cache

from sides import MODEL, RANK, RATE, Clock, compare, metrics, parser_for, trl_settings
from transformers import AutoTokenizer

import drillyard

TASKS, GROUP, ANSWER = 4, 8, 24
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
    return [line["seconds"] for line in metrics(folder)], sum(line["tokens"] for line in metrics(folder))


def run_trl(steps, folder, precision, batch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (settings, lora), clock, tokens = trl_settings(folder, steps, precision), Clock(), []

    def reward(completion_ids, **_):
        tokens.extend(map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    config = GRPOConfig(
        **settings,
        per_device_train_batch_size=int(batch),
        gradient_accumulation_steps=TASKS * GROUP // int(batch),
        num_generations=GROUP,
        max_completion_length=ANSWER,
        generation_kwargs={"min_new_tokens": ANSWER},
        beta=0.0,
    )
    rows = Dataset.from_list([{"prompt": conversation(seed)} for seed in range(TASKS * steps)])
    GRPOTrainer(MODEL, reward, config, train_dataset=rows, peft_config=lora, callbacks=[clock]).train()
    return clock.seconds, sum(tokens)


def describe():
    render = AutoTokenizer.from_pretrained(MODEL).apply_chat_template
    first, second = (render(conversation(seed), add_generation_prompt=True)["input_ids"] for seed in (0, 1))
    shared = next(index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    print(f"{TASKS} prompts of {len(first)} tokens, {shared} shared, x {GROUP} answers of {ANSWER} tokens")


if __name__ == "__main__":
    arguments = parser_for(__doc__, 2, ["bfloat16:2", "bfloat16:8", "float32:4"]).parse_args()
    describe()
    compare(arguments, run_drillyard, run_trl)
