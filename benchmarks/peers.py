"""The peers' side of each workload: TRL, transformers' `generate`, and llama.cpp's server."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from ours import ROWS
from shapes import RANK, RATE, lottery
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import drillyard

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


def trl_settings(folder, steps, precision, batch, rows):
    """What TRL's trainers share: a config's keywords, and the adapter."""
    from peft import LoraConfig

    batch = min(int(batch), rows)
    settings = {"output_dir": folder, "use_cpu": not GPU, "learning_rate": RATE, "max_steps": steps}
    settings |= {
        "model_init_kwargs": {"dtype": precision},
        "bf16": False,
        "gradient_checkpointing": False,
    }  # no autocast
    settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": rows // batch}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return settings, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def play(model, tokenizer, shape, prompts, **sampling):
    """One call of `generate` a turn. Returns each prompt's ids, those that follow, and which of those were answers."""
    firsts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    rests, masks = [[] for _ in prompts], [[] for _ in prompts]
    for turn in range(shape.turns):
        rows = {"input_ids": [first + rest for first, rest in zip(firsts, rests, strict=True)]}
        inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        answers = model.generate(**inputs, max_new_tokens=shape.answer, **sampling)[:, inputs["input_ids"].shape[1] :]
        for answer, rest, mask in zip(answers.tolist(), rests, masks, strict=True):
            answer = answer[: [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
            seen = f"<|im_end|>\n<|im_start|>user\n{shape.observed()}<|im_end|>\n<|im_start|>assistant\n"
            seen = tokenizer.encode(seen) * (turn + 1 < shape.turns)
            rest += answer + seen
            mask += [1] * len(answer) + [0] * len(seen)
    return firsts, rests, masks


def grpo(shape, steps, folder, precision, batch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        tokens.extend(map(len, completion_ids) if shape.turns == 1 else ())
        return [random.random() for _ in completion_ids]

    def rollout(prompts, trainer):
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": shape.answer}
        firsts, rests, masks = play(trainer.model, trainer.processing_class, shape, prompts, **sampling)
        tokens.extend(map(sum, masks))
        return {"prompt_ids": firsts, "completion_ids": rests, "env_mask": masks, "logprobs": None}

    settings, lora = trl_settings(folder, steps, precision, batch, shape.tasks * shape.group)
    settings |= {"num_generations": shape.group, "max_completion_length": shape.answer, "beta": 0.0}
    config, clock, tokens = GRPOConfig(**settings, generation_kwargs={"min_new_tokens": shape.answer}), Clock(), []
    rows = Dataset.from_list([{"prompt": shape.conversation(seed)} for seed in range(shape.tasks * steps)])
    more = {"rollout_func": rollout} if shape.turns > 1 else {}
    GRPOTrainer(shape.model, reward, config, train_dataset=rows, peft_config=lora, callbacks=[clock], **more).train()
    return clock.seconds, sum(tokens)


def sft(rows, steps, folder, precision, batch, packed=None):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from drillyard.data.conversations import read_corpus
    from drillyard.data.partition import epoch_order, quotas
    from drillyard.data.sources import find_sources

    chats = read_corpus(find_sources(rows.file, None, None), {}, None).rows
    chats = epoch_order(chats, quotas(chats, False, None), rows.seed, 0)[: ROWS * steps]
    pairs = [{"prompt": list(chat.messages[:-1]), "completion": list(chat.messages[-1:])} for chat in chats]
    (settings, lora), clock = trl_settings(folder, steps, precision, batch, ROWS), Clock()
    config = SFTConfig(**settings, train_sampling_strategy="sequential", padding_free=bool(packed), max_length=None)
    trainer = SFTTrainer(
        rows.model, config, train_dataset=Dataset.from_list(pairs), peft_config=lora, callbacks=[clock]
    )
    tokens = int((trainer.data_collator(list(trainer.train_dataset))["labels"] != -100).sum())
    trainer.train()
    return clock.seconds, tokens


def generate(shape, steps, folder, precision, batch):
    model = AutoModelForCausalLM.from_pretrained(shape.model, dtype=precision).to("cuda" if GPU else "cpu")
    tokenizer, prompts = AutoTokenizer.from_pretrained(shape.model), list(map(shape.conversation, range(shape.tasks)))
    started, tokens = time.perf_counter(), 0
    for start in range(0, shape.tasks, int(batch)):
        tokens += sum(map(sum, play(model, tokenizer, shape, prompts[start : start + int(batch)], do_sample=False)[2]))
    return [time.perf_counter() - started], tokens


def llama_cpp(shape, steps, folder, precision, slots):
    """Each client keeps to one slot, whose cache then lasts from turn to turn."""
    import httpx2

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from servers import running

    def client(slot):
        tokens = 0
        for seed in range(slot, shape.tasks, slots):
            messages = shape.conversation(seed)
            for _ in range(shape.turns):
                request = {"messages": messages, "temperature": 0, "max_tokens": shape.answer, "id_slot": slot}
                answer = http.post(f"{url}/v1/chat/completions", json=request).raise_for_status().json()
                messages += [answer["choices"][0]["message"], {"role": "user", "content": shape.observed()}]
                tokens += answer["usage"]["completion_tokens"]
        return tokens

    drillyard.train(lottery(shape), model=shape.model, steps=0, eval_episodes=0, out=f"{folder}/run")
    drillyard.export(f"{folder}/run", format="gguf", dtype="float32", out=f"{folder}/gguf")
    kind = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[precision]
    subprocess.run(["llama-quantize", f"{folder}/gguf/model.gguf", file := f"{folder}/own.gguf", kind], check=True)
    slots, threads = int(slots), torch.get_num_threads()
    settings = ["--port", "{port}", "-np", slots, "-c", 768 * slots, "-t", threads, "--cache-ram", 0]
    with (
        running(["llama-server", "-m", file, *settings], "/health") as url,
        httpx2.Client(timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(slots) as pool,
    ):
        started = time.perf_counter()
        tokens = sum(pool.map(client, range(slots)))
        return [time.perf_counter() - started], tokens
