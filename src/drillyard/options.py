"""Every option, once: these classes are the flags, the help, the TOML keys and the Python keywords."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from drillyard.records import Outcome, Split, Thinking


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _items(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _numbers(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else _items(value)


def _ranges(value: Any) -> Any:
    """As in 1,5-9."""
    spans = [re.fullmatch(r"(\d{1,9})-(\d{1,9})", str(item)) or item for item in _numbers(value)]
    if any(isinstance(span, re.Match) and not 0 <= int(span[2]) - int(span[1]) <= 10**7 for span in spans):
        raise ValueError("a range goes upward, by at most ten million")
    return [
        n for span in spans for n in (range(int(span[1]), int(span[2]) + 1) if isinstance(span, re.Match) else [span])
    ]


def _several(value: Any) -> Any:
    return [value] if callable(value) else _items(value)


def _pairs(value: Any) -> Any:
    return dict(item.partition("=")[::2] for item in _items(value)) if isinstance(value, str) else value


MODELS = "a run folder, a Hugging Face model name or folder, ollama:NAME or openai:NAME[@URL]"

Format = Literal["adapter", "merged", "gguf", "ollama"]
Names = Annotated[list[str], BeforeValidator(_items)]
Counts = Annotated[list[int], BeforeValidator(_ranges)]

# Options whose default differs from verb to verb.
Rate = Annotated[float, Field(gt=0, description="the peak learning rate")]
Warmup = Annotated[int, Field(ge=0, description="updates over which the learning rate rises")]
Schedule = Annotated[
    Literal["constant", "linear", "cosine", "step", "exponential", "plateau"],
    Field(description="how the learning rate falls after the warm-up"),
]
Norm = Annotated[float, Field(ge=0, description="clip the gradient to this norm; 0 does not clip")]
Interval = Annotated[int, Field(ge=0, description="steps between printed lines; 0 prints none")]
Seed = Annotated[int, Field(ge=0, lt=2**31, description="decides the tasks or rows, and every random draw")]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelOptions(Strict):
    """How a local model runs."""

    seed: Seed = 0
    agent: str | None = _option(None, "the agent to play, where the model has several")
    thinking: Thinking = _option(None, "whether it reasons before it acts; as its template has it")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = _option("auto", "auto is the device's fastest")
    device: str = _option("auto", "a PyTorch device; auto is a GPU where there is one")
    quantize: Literal["nf4"] | None = _option(None, "keep the frozen weights in 4 bits")
    memory: float | None = _option(None, "gigabytes of activations or cache; 0.7 to 2 on a CPU", gt=0, le=1024)
    cache_dir: str | None = _option(None, "the folder for downloads and cached replies, in place of the usual")
    trust_remote_code: bool = _option(False, "run code that comes with the model")


class ReplyOptions(ModelOptions):
    """How it replies."""

    max_new_tokens: int = _option(64, "the longest reply, in tokens", ge=1)
    top_p: float = _option(1.0, "sample among the likeliest tokens that make up this share", gt=0, le=1)
    context: int = _option(4096, "tokens of prompt and reply together; old turns are left out to fit", ge=2)
    concurrency: int = _option(4, "requests to a served model at once", ge=1, le=100)
    request_timeout: float = _option(120.0, "seconds that one of them may take", gt=0, le=86_400)
    retries: int = _option(4, "of one that fails, each after twice the pause", ge=0, le=100)
    reply_cache: bool = _option(True, "keep a served model's replies on disk, and use them again")


class TuningOptions(ModelOptions):
    """Which of its weights train."""

    model: str = _option("HuggingFaceTB/SmolLM2-135M-Instruct", "a run folder, or a Hugging Face model name or folder")
    push: str | None = _option(None, "a Hub repository, as owner/name, to upload the result to in private")
    lora_rank: int = _option(16, "of a new adapter", ge=1, le=1024)
    lora_alpha: int | None = _option(None, "of a new adapter; twice the rank by default", ge=1)
    lora_bias: Literal["none", "all", "lora_only"] = _option("none", "the biases that train with a new adapter")
    lora_targets: Annotated[list[str] | None, BeforeValidator(_items)] = _option(
        None, "the layers of a new adapter, as in q_proj,v_proj; every linear layer by default", min_length=1
    )
    full: bool = _option(False, "train every weight, in float32, in place of an adapter")
    activation_checkpointing: bool = _option(False, "compute each layer twice, to hold far fewer activations")
    offload: bool = _option(False, "do that, and hold those few in the CPU's memory")


class StepOptions(Strict):
    """The optimiser step and what is kept of it, for `train`, `sft` and `fit` alike."""

    out: str | None = _option(None, "the run folder; a new one under runs/ by default")
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop", "adagrad"] = _option("adamw", "PyTorch's optimiser")
    learning_rate: Rate = 3e-4
    weight_decay: float = _option(0.0, "the optimiser's weight decay", ge=0)
    momentum: float = _option(0.0, "of sgd and rmsprop", ge=0, lt=1)
    warmup: Warmup = 3
    schedule: Schedule = "constant"
    decay: float = _option(0.1, "the factor of each fall of step and plateau, or of all of exponential's", gt=0, lt=1)
    decay_every: int | None = _option(None, "updates between step's falls, or bad validations before plateau's", ge=1)
    max_grad_norm: Norm = 1.0
    accumulation: int = _option(1, "batches in one step", ge=1, le=1024)

    eval_every: int = _option(0, "steps between validations, whose best weights are the result; 0 is never", ge=0)
    patience: int | None = _option(None, "stop after this many validations in a row bring no improvement", ge=1)
    min_delta: float = _option(0.0, "the least change that counts as an improvement there", ge=0)
    log_every: Interval = 1
    save_every: int = _option(10, "steps between checkpoints", ge=1)
    keep_checkpoints: int = _option(2, "how many checkpoints stay", ge=1)
    tensorboard: bool = _option(False, "also write the metrics to the run's tensorboard folder")
    wandb: str | None = _option(None, "also send the metrics to this Weights & Biases project")


class Options(ReplyOptions):
    """What every verb with an environment takes."""

    env_options: dict[str, Any] = _option({}, "a keyword for the environment's constructor")
    data: str | None = _option(None, "rows for the tasks: a file, a folder or a Hub data set")
    test_data: str | None = _option(None, "the rows to test on, in place of a share of --data")
    held_out: float = _option(0.1, "that share, up to 500 rows", gt=0, le=0.5)
    columns: Annotated[dict[str, str], BeforeValidator(_pairs)] = _option(
        {}, "other names for the rows' columns, as in prompt=question"
    )
    reward: Annotated[list[Any], BeforeValidator(_several)] = _option(
        [], "file.py:function, a reward function as for TRL; repeat it for more"
    )
    solved: Any = _option(None, "file.py:function, which says in the same way which episodes are solved")
    tool: Annotated[list[Any], BeforeValidator(_several)] = _option(
        [], "file.py:function, a tool for a file of prompts; repeat it for more"
    )
    level: int | None = _option(None, "keep to this level; 0 is all of them", ge=0)
    split: Split = _option("test", "where the evaluated tasks come from")
    parallel: int = _option(128, "episodes played at once", ge=1, le=4096)
    env_timeout: float = _option(60.0, "seconds that one call of the environment may take", gt=0, le=86_400)
    player: Annotated[dict[str, Any], BeforeValidator(_pairs)] = _option(
        {}, "NAME=P: the model that answers the environment's `ask`; P may also be base or self"
    )
    player_temperature: float = _option(0.7, "of those players; 0 is greedy", ge=0)
    player_top_p: float = _option(0.9, "of those players", gt=0, le=1)
    player_max_new_tokens: int = _option(64, "their longest reply, in tokens", ge=1)


class PlayOptions(Options):
    policy: str | None = _option(None, f"expert, random, {MODELS}")
    task: str | None = _option(None, "the id of a named task")
    temperature: float = _option(0.0, "sampling temperature; 0 is greedy", ge=0)
    pattern: bool = _option(True, "keep sampling to the action pattern")


class CheckOptions(Options):
    policy: str | None = _option(None, f"also see whether this model gets a signal to learn from: {MODELS}")
    tasks: int = _option(12, "for each strategy, and at least three of each level", ge=2, le=10_000)
    temperature: float = _option(1.0, "at which that model samples", gt=0)
    pattern: bool = _option(True, "keep its sampling to the action pattern")


class EpisodesOptions(Strict):
    """A filter takes a list, as in 1,2, and where it counts also ranges, as in 10-20."""

    phase: Names = _option([], "imitation, reward, validation, before, warm, after, without_pattern, eval or against")
    split: Annotated[list[Split], BeforeValidator(_items)] = _option([], "train, validation or test")
    level: Counts = _option([], "only these levels, as in 1,2")
    kind: Names = _option([], "only these kinds of task")
    outcome: Annotated[list[Outcome], BeforeValidator(_items)] = _option(
        [], "solved, failed, out_of_turns or unavailable"
    )
    step: Counts = _option([], "only these steps, as in 10-20")
    number: Counts = _option([], "only these episodes of the reward steps, or of --phase, counted from 1")
    show: int | None = _option(None, "how many transcripts to print; 3 unless they are numbered or exported", ge=0)
    export: str | None = _option(None, "write those of training tasks to this new .jsonl file, which sft reads")
    store: str | None = _option(None, "the episode store again, where its URL holds a password")


class EvalOptions(PlayOptions):
    against: str | None = _option(None, "a second policy, to compare with on the same tasks")
    pass_at: int = _option(1, "play each task this many times, by default at temperature 1, for pass@k", ge=1, le=1024)
    episodes: int = _option(200, "episodes to play; with rows, each of them once", ge=1, le=1_000_000)
    out: str | None = _option(None, "a new folder for the result and its episodes")


class TrainOptions(TuningOptions, Options, StepOptions):
    model: str = _option(TuningOptions.model_fields["model"].default, MODELS)
    algorithm: str = _option(
        "grpo", "grpo, ppo, memory, rloo, dr_grpo, dapo, gspo, gigpo, rejection, or file.py:function"
    )
    steps: int = _option(60, "reward steps", ge=0)
    episodes: int | None = _option(None, "training episodes, in place of --steps", ge=1)
    warm_start: int | None = _option(None, "imitation steps first; 10 where the environment has an expert", ge=0)
    smoke: bool = _option(False, "go through every stage with tiny settings")
    eval_episodes: int = _option(200, "in each evaluation, or each test row once; 0 turns it off", ge=0, le=1_000_000)

    tasks_per_step: int = _option(8, "tasks in a batch", ge=1, le=10_000)
    group_size: int = _option(8, "episodes of each task", ge=1, le=1024)
    temperature: float = _option(1.0, "sampling temperature in training; evaluation is greedy", gt=0)
    min_new_tokens: int = _option(0, "the shortest reply in training, where there is no action pattern", ge=0)

    warm_learning_rate: float = _option(1e-3, "of the imitation steps", gt=0)
    warm_episodes: int = _option(16, "expert episodes in an imitation step", ge=1, le=10_000)
    epochs: int = _option(1, "passes over each step's episodes", ge=1)
    minibatches: int = _option(1, "updates in such a pass", ge=1, le=10**6)
    clip: float = _option(0.2, "how far the probability ratio may move from 1 over those updates", gt=0)
    clip_high: float | None = _option(None, "how far it may rise, where that differs", gt=0)
    entropy: float = _option(0.0, "weight of the bonus for entropy", ge=0)
    discount: float = _option(1.0, "what a reward one turn later is worth, in ppo and gigpo", gt=0, le=1)
    gae_lambda: float = _option(0.95, "how far ppo trusts later rewards over later values", ge=0, le=1)
    value_weight: float = _option(0.5, "weight of ppo's value loss", gt=0)
    value_clip: float = _option(0.2, "how far a value may move over a step's updates", gt=0)
    kl: float = _option(0.0, "weight of the KL divergence from the policy at the first reward step", ge=0)
    average: int = _option(8, "the result is a running mean of the weights over about this many last steps", ge=1)
    pattern_weight: float = _option(0.1, "weight of the loss that teaches the action pattern itself", ge=0)

    capacity: int = _option(200, "the most episodes that memory keeps", ge=1, le=10_000)
    recall: int = _option(3, "how many of them are shown at each turn", ge=1, le=100)
    temperature_decay: float = _option(0.995, "what memory multiplies the temperature by for each episode", gt=0, le=1)
    min_temperature: float = _option(0.1, "where that stops", ge=0)

    promote_on: Literal["success", "reward"] = _option("success", "what opens the next level")
    promote_at: Annotated[list[float], BeforeValidator(_numbers)] = _option(
        [0.8], "the share solved or mean reward that does; or one for each level, as in 0.9,0.7", min_length=1
    )
    promote_window: int = _option(50, "over this many episodes of the newest level", ge=1)
    transcripts: Annotated[list[PositiveInt], BeforeValidator(_items)] = _option(
        [], "write out these episodes of the reward steps, counted from 1, as in 1,50"
    )
    stop_on: Names = _option([], "end the training at an alert of these kinds, as in reward_hacking, or at any")
    store: str | None = _option(None, "a SQLAlchemy URL for the episodes, in place of the run's episodes.db")

    @property
    def episodes_per_step(self) -> int:
        return self.tasks_per_step * self.group_size * self.accumulation


class ServeOptions(Options):
    host: str = _option("127.0.0.1", "the address to listen on; any but loopback needs DRILLYARD_TOKEN")
    port: int = _option(7860, "0 takes a free one", ge=0, le=65_535)
    max_episodes: int = _option(128, "episodes under way at once", ge=1, le=4096)
    idle_timeout: float = _option(600.0, "seconds after which a silent client loses its episode", gt=0, le=86_400)
    max_request_bytes: int = _option(2**20, "the largest request", ge=1, le=2**30)


class SftOptions(TuningOptions, StepOptions):
    dry_run: bool = _option(False, "show what would be trained on, without loading the weights")
    steps: int | None = _option(None, "optimiser steps, in place of --epochs", ge=1)
    epochs: int | None = _option(None, "passes over the data; one, or up to ten where that is under 40 steps", ge=1)
    batch_size: int = _option(16, "rows in a batch", ge=1, le=100_000)
    max_length: int = _option(2048, "the most tokens of a row", ge=2)

    columns: Annotated[dict[str, str], BeforeValidator(_pairs)] = _option(
        {}, "the columns that hold each field, as in prompt=question,completion=answer"
    )
    files: str | None = _option(None, "read only these files of a folder or a Hub data set, as in 'main/*'")
    held_out: float = _option(0.1, "the share of each agent's rows that is held out, without a test file", ge=0, le=0.5)
    eval_rows: int = _option(100, "the most rows that this holds out for an agent", ge=1)
    balance: bool = _option(False, "give every agent as many rows in an epoch as the largest")
    max_per_agent: int | None = _option(None, "the most rows of an agent in an epoch", ge=1)

    agent: str | None = _option(None, "the agent of rows that name none")
    agent_prefix: str = _option("<|agent:", "what comes before the name in an agent's token")
    agent_suffix: str = _option("|>", "what comes after it")
    memory: float | None = _option(
        None, "gigabytes of activations, past which a step is split; 1.5 on a CPU", gt=0, le=1024
    )
    lora_dropout: float = _option(0.0, "dropout on the adapter's inputs", ge=0, lt=1)
    learning_rate: Rate = 5e-4
    warmup: Warmup = 5
    schedule: Schedule = "linear"
    log_every: Interval = 5


class FitOptions(StepOptions):
    """`eval_every`, `log_every` and `save_every` are once an epoch unless they are given."""

    epochs: int = Field(10, ge=1)
    steps: int | None = Field(None, ge=1)
    batch_size: int = Field(32, ge=1)
    shuffle: bool = True
    seed: Seed | None = None
    loss: Literal["cross_entropy", "mse", "l1", "huber", "binary", "kl", "own"] | None = None
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    device: str | None = None
    resume: bool = False
    learning_rate: Rate = 1e-3
    warmup: Warmup = 0
    max_grad_norm: Norm = 0.0


class FormatOptions(Strict):
    """What `export` and `push` share."""

    dtype: Literal["float32", "float16", "bfloat16"] | None = _option(None, "float32 for merged, and float16 for GGUF")
    agent: str | None = _option(None, "the agent whose token a GGUF file's template adds by itself")
    cache_dir: str | None = _option(None, "the folder for downloads, in place of the usual")
    trust_remote_code: bool = _option(False, "run code that comes with the model")


class ExportOptions(FormatOptions):
    format: Format = _option("merged", "a PEFT adapter, a transformers model, a GGUF file, or that with a Modelfile")
    out: str | None = _option(None, "a new folder")


class PushOptions(FormatOptions):
    format: Format | None = _option(None, "as for export; the adapter, where the run has one")
    public: bool = _option(False, "let everybody see a new repository, or write to one that is public")
    message: str = _option("Upload a model trained with drillyard", "the commit message", min_length=1)
    dry_run: bool = _option(False, "list the files, and upload nothing")


class ChatOptions(ReplyOptions):
    system: str | None = _option(None, "the system prompt, in place of training's")
    pattern: bool = _option(True, "keep replies to the action pattern of training")
    temperature: float = _option(0.0, "sampling temperature; 0 is greedy", ge=0)
    max_new_tokens: int = _option(256, "the longest reply, in tokens", ge=1)
