"""Every option, once: these classes are the flags, the help, the TOML keys and the Python keywords."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from drillyard.records import Split

Precision = Literal["auto", "float32", "bfloat16"]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class ModelOptions(BaseModel):
    """How a local model runs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    max_new_tokens: int = _option(64, "the longest reply, in tokens", ge=1)
    top_p: float = _option(1.0, "sample among the likeliest tokens that make up this share", gt=0, le=1)
    context: int = _option(4096, "tokens of prompt and reply together; old turns are left out to fit", ge=2)
    precision: Precision = _option("auto", "auto is bfloat16 where the processor has it, else float32")
    memory: float | None = _option(None, "gigabytes of activations or cache; 1, or 0.7 in float32", gt=0, le=1024)
    trust_remote_code: bool = _option(False, "run code that comes with the model")


class Options(ModelOptions):
    """What every verb takes."""

    env_options: dict[str, Any] = _option({}, "a keyword for the environment's constructor")
    seed: int = _option(0, "decides the tasks and every random draw", ge=0, lt=2**31)
    level: int | None = _option(None, "keep to this level", ge=1)
    split: Split = _option("test", "where the evaluated tasks come from")
    parallel: int = _option(128, "episodes played at once", ge=1, le=4096)
    env_timeout: float = _option(60.0, "seconds that one call of the environment may take", gt=0, le=86_400)


class PlayOptions(Options):
    policy: str | None = _option(None, "expert, random, a run folder, or a Hugging Face model name or folder")
    task: str | None = _option(None, "the id of a named task")
    temperature: float = _option(0.0, "sampling temperature; 0 is greedy", ge=0)
    pattern: bool = _option(True, "keep sampling to the action pattern")


class EvalOptions(PlayOptions):
    episodes: int = _option(200, "episodes to play", ge=1, le=1_000_000)
    out: str | None = _option(None, "a new folder for the result and its episodes")


class TrainOptions(Options):
    model: str = _option("HuggingFaceTB/SmolLM2-135M-Instruct", "a run folder, or a Hugging Face model name or folder")
    algorithm: Literal["grpo"] = _option("grpo", "how rewards become gradients")
    steps: int = _option(60, "reward steps", ge=0)
    episodes: int | None = _option(None, "training episodes, in place of --steps", ge=1)
    warm_start: int | None = _option(None, "imitation steps first; 10 where the environment has an expert", ge=0)
    out: str | None = _option(None, "the run folder; a new one under runs/ by default")
    smoke: bool = _option(False, "go through every stage with tiny settings")
    eval_episodes: int = _option(200, "held-out episodes in each evaluation; 0 turns it off", ge=0, le=1_000_000)

    tasks_per_step: int = _option(8, "tasks in a batch", ge=1, le=10_000)
    group_size: int = _option(8, "episodes of each task", ge=2, le=1024)
    accumulation: int = _option(1, "batches that are played, one after another, for one step", ge=1, le=1024)
    temperature: float = _option(1.0, "sampling temperature in training; evaluation is greedy", gt=0)
    min_new_tokens: int = _option(0, "the shortest reply in training, where there is no action pattern", ge=0)

    learning_rate: float = _option(3e-4, "of the reward steps", gt=0)
    warm_learning_rate: float = _option(1e-3, "of the imitation steps", gt=0)
    warm_episodes: int = _option(16, "expert episodes in an imitation step", ge=1, le=10_000)
    lora_rank: int = _option(16, "of a new adapter", ge=1, le=1024)
    full: bool = _option(False, "train every weight, in float32, in place of an adapter")
    max_grad_norm: float = _option(1.0, "clip the gradient to this norm", gt=0)
    epochs: int = _option(1, "updates on each step's episodes", ge=1)
    clip: float = _option(0.2, "how far the probability ratio may move from 1 over those updates", gt=0)
    kl: float = _option(0.0, "weight of the KL divergence from the policy at the first reward step", ge=0)
    average: int = _option(8, "the result is a running mean of the weights over about this many last steps", ge=1)
    pattern_weight: float = _option(0.1, "weight of the loss that teaches the action pattern itself", ge=0)

    promote_at: float = _option(0.8, "the share solved that opens the next level", ge=0, le=1)
    promote_window: int = _option(50, "over this many episodes of the newest level", ge=1)

    save_every: int = _option(10, "steps between checkpoints", ge=1)
    keep_checkpoints: int = _option(2, "how many checkpoints stay", ge=1)
    store: str | None = _option(None, "a SQLAlchemy URL for the episodes, in place of the run's episodes.db")
