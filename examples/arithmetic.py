"""Word problems with two reward functions in TRL's form.

drillyard train examples/arithmetic.jsonl --config examples/arithmetic.toml
python examples/arithmetic.py             # the same functions in TRL's GRPOTrainer
"""

import re
from pathlib import Path


def correct(completions, answer, **kwargs):
    """The last number of the reply is the answer."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(truth)]) for found, truth in zip(numbers, answer, strict=True)]


def brief(completions, **kwargs):
    """One sentence, which is finished and holds a number."""
    return [0.2 * bool(re.fullmatch(r"[^.\n]*\d[^.\n]*\.", completion[0]["content"])) for completion in completions]


def trl_trainer(model="HuggingFaceTB/SmolLM2-135M-Instruct", rows=None, **settings):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    rows = Dataset.from_list(rows) if rows else Dataset.from_json(str(Path(__file__).with_suffix(".jsonl")))
    usual = {"num_generations": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_steps": 60}
    usual |= {"max_completion_length": 32, "learning_rate": 3e-4, "lr_scheduler_type": "constant_with_warmup"}
    usual |= {"warmup_steps": 3, "output_dir": "runs/trl", "use_cpu": True, "bf16": False, "report_to": "none"}
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return GRPOTrainer(model, [correct, brief], GRPOConfig(**usual | settings), train_dataset=rows, peft_config=lora)


if __name__ == "__main__":
    trl_trainer().train()
