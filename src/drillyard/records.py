"""The records that pass between the layers."""

import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

from drillyard.errors import InputError, MissingColumn, unknown

Split = Literal["train", "validation", "test"]
Outcome = Literal["solved", "failed", "out_of_turns", "unavailable"]
Thinking = Literal["on", "off"] | None
Message = dict[str, Any]
Observation = str | list[Message]
DEEPEST = 100  # levels of tools or their calls, through which a chat template recurses
TURN_RULES = (
    "action_pattern",
    "max_turns",
    "reminder",
    "malformed_reward",
    "timeout_reward",
)  # that a server passes on


class Row(dict[str, Any]):
    """A row of the user's data, by column in any letter case. Rows that ask the same have one `key` and `name`."""

    __slots__ = ("key", "name", "place", "spellings")
    key: str  # a digest of what it asks
    name: str
    place: str  # the file and the line
    spellings: tuple[str, ...]  # of the columns in the file

    def __missing__(self, column: str) -> Any:
        if (plain := str(column).strip().lower()) != column:
            return self[plain]
        raise MissingColumn(f"{self.place}: {unknown('column', column, self)} Add it, or pass --columns {column}=NAME.")

    def __contains__(self, column: object) -> bool:
        return super().__contains__(str(column).strip().lower())

    def get(self, column: str, default: Any = None) -> Any:
        return super().get(str(column).strip().lower(), default)


@dataclass(frozen=True)
class Task:
    """Decides an episode whole."""

    seed: int
    split: Split = "train"
    level: int = 1
    id: str | None = None
    row: Mapping[str, Any] | None = None

    @property
    def key(self) -> str:
        """Equal for equal tasks."""
        return f"{self.split}/{self.level}/{self.id}/{self.seed}"

    @cached_property
    def rng(self) -> random.Random:
        """The task's random stream. Splits and levels draw differently from one seed."""
        return random.Random(self.key)


@dataclass(frozen=True)
class Step:
    """An environment's answer to one action. `reward` is a number, or named columns that are summed."""

    observation: Observation
    reward: float | Mapping[str, float] = 0.0
    done: bool = False
    solved: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rules:
    """The attributes of an environment, as they stood after its latest call."""

    system: str
    max_turns: int
    action_pattern: str | None
    malformed_reward: float
    reminder: str
    timeout_reward: float
    kind: str | None
    task_id: str | None
    levels: int
    deterministic: bool
    knows_success: bool
    expert_success: float
    notice: str
    tools: tuple[Message, ...]  # JSON schemas


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, call: Any) -> Self:
        """From any chat format's shape of a call. Raises ValueError."""
        call = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            raise ValueError("a tool call needs a name")
        arguments = call.get("arguments", call.get("parameters")) or {}
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("the arguments of a tool call must be an object")
        if is_deeper([arguments], DEEPEST):
            raise ValueError(f"the arguments of a tool call are nested over {DEEPEST} levels deep")
        return cls(call["name"], json.loads(json.dumps(arguments, allow_nan=False)))

    def __str__(self) -> str:
        return f"{self.name}({json.dumps(self.arguments, ensure_ascii=False)})"


class Action(str):
    """What the agent said, without its reasoning and tool calls. `truncated` is true where the length limit cut it."""

    truncated: bool
    reasoning: str
    tool_calls: tuple[ToolCall, ...]

    def __new__(
        cls, text: str = "", truncated: bool = False, *, reasoning: str = "", tool_calls: Iterable[ToolCall] = ()
    ) -> Self:
        action = super().__new__(cls, text)
        action.truncated, action.reasoning, action.tool_calls = truncated, reasoning, tuple(tool_calls)
        return action

    @classmethod
    def of(cls, message: Message, truncated: bool = False) -> Self:
        """From an assistant's message. Raises ValueError for a tool call that is none."""
        calls, reasoning = map(ToolCall.of, message.get("tool_calls") or ()), message.get("reasoning_content")
        return cls(message.get("content") or "", truncated, reasoning=reasoning or "", tool_calls=calls)

    def saying(self, text: str) -> Action:
        return Action(text, self.truncated, reasoning=self.reasoning, tool_calls=self.tool_calls)

    def message(self, turn: int = 0) -> Message:
        calls = [  # Mistral's templates want ids of nine letters and digits
            {"id": f"c{turn:05d}{number:03d}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(self.tool_calls)
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": str(self)} | {key: value for key, value in more.items() if value}


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `min_new_tokens` holds back the end of a reply that has no pattern."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    min_new_tokens: int = 0


@dataclass(frozen=True)
class Prompt:
    """A conversation as a local model reads it."""

    text: str
    ids: tuple[int, ...]
    dropped: int = 0  # old turns left out to fit the context


@dataclass(frozen=True)
class Draw:
    """One token of a reply, with the distribution that it came from. Token sets are bit masks; None is every token."""

    token: int
    logprob: float = 0.0
    allowed: bytes | None = None  # what the action pattern permits
    support: bytes | None = None  # what was left to draw from, after the pattern and top-p


plain_draw = cache(Draw)  # of a token that was written, not drawn. A data set has millions


@dataclass(frozen=True)
class Reply:
    """A policy's answer. A local model adds the exact tokens that it read and wrote."""

    text: str
    truncated: bool = False
    prompt: Prompt | None = None
    draws: tuple[Draw, ...] = ()
    parsed: Action | None = None  # where the text holds reasoning or tool calls
    flaw: str = ""  # why a tool call in it could not be read

    @classmethod
    def of(cls, action: str) -> Self:
        """From a player that writes in no model's format. The text then shows all the parts."""
        if not isinstance(action, Action):
            return cls(action)
        parts = [action.reasoning and f"<think>{action.reasoning}</think>", action, *map(str, action.tool_calls)]
        parsed = action if action.reasoning or action.tool_calls else None
        return cls("\n".join(filter(None, parts)), action.truncated, parsed=parsed)

    @property
    def action(self) -> Action:
        return Action(self.text, self.truncated) if self.parsed is None else self.parsed


@dataclass(frozen=True)
class Turn:
    """One reply and what came of it. A malformed reply broke the action pattern and never reached the environment."""

    reply: Reply
    observation: Observation
    rewards: Mapping[str, float]
    pattern: str | None = None  # the action pattern of this turn
    malformed: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Episode:
    """One attempt at a task. `outcome` is None while it is being played."""

    task: Task
    system: str = ""
    opening: Observation = ""
    kind: str | None = None
    task_id: str | None = None
    turns: tuple[Turn, ...] = ()
    outcome: Outcome | None = None
    fault: str | None = None  # why it was set aside
    asked: tuple[Mapping[str, Any], ...] = ()  # of other players: `turn` (0 in reset), `player`, `messages`, `reply`
    tools: tuple[Message, ...] = ()  # JSON schemas

    @classmethod
    def of(cls, messages: Sequence[Message], tools: Iterable[Message] = ()) -> Self:
        """A conversation that no environment played. Each assistant's message that answers something is a turn."""
        plain = [{"role": message["role"], "content": message["content"]} for message in messages]
        starts = [index for index, message in enumerate(plain) if index and message["role"] == "assistant"]
        spans = pairwise([*starts, len(plain)])
        turns = tuple(Turn(Reply.of(Action.of(messages[start])), plain[start + 1 : end], {}) for start, end in spans)
        return cls(Task(0), opening=plain[: starts[0]] if starts else plain, turns=turns, tools=tuple(tools))

    @property
    def solved(self) -> bool:
        return self.outcome == "solved"

    @property
    def identity(self) -> str:
        """Equal for episodes that count as one task."""
        return self.task_id or self.task.key

    @property
    def dropped(self) -> int:
        """How many old turns the last prompt left out."""
        prompt = self.turns[-1].reply.prompt if self.turns else None
        return prompt.dropped if prompt else 0

    @property
    def rewards(self) -> dict[str, float]:
        """Each reward column, summed over the turns."""
        names = dict.fromkeys(name for turn in self.turns for name in turn.rewards)
        return {name: math.fsum(turn.rewards.get(name, 0.0) for turn in self.turns) for name in names}

    @property
    def reward(self) -> float:
        return math.fsum(self.rewards.values())

    def messages(self, skip: int = 0) -> list[Message]:
        """The conversation so far, without its `skip` oldest turns. The system prompt and the task always stay."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += as_messages(self.opening)
        for number, turn in enumerate(self.turns[skip:], skip):
            messages.append(said := turn.reply.action.message(number))
            calls = iter(said.get("tool_calls", ()))
            for message in as_messages(turn.observation):  # results answer the calls in order
                call = next(calls, None) if message["role"] == "tool" else None
                messages.append(
                    message | {"tool_call_id": call["id"], "name": call["function"]["name"]} if call else message
                )
        return messages


Group = Sequence[Episode]  # the episodes of one task


class Entry(NamedTuple):
    """A stored episode without its transcript."""

    phase: str
    step: int
    place: int  # within its step, from 0
    number: int  # within its phase, from 1
    split: str
    level: int
    kind: str | None
    outcome: str
    reward: float | None


def is_served(model: str) -> bool:
    return model.startswith(("ollama:", "openai:"))


def as_messages(observation: Observation) -> list[Message]:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else observation


def tool_schema(schema: Any) -> Message:
    """In the shape that chat templates and servers take, with or without its wrapper before. Raises ValueError."""
    function = schema.get("function", schema) if isinstance(schema, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError("a tool's schema needs a name")
    return {
        "type": "function",
        "function": {"parameters" if key == "input_schema" else key: own for key, own in function.items()},
    }


def is_deeper(containers: list[Any], levels: int) -> bool:
    """Whether dicts and lists are nested in these beyond that many levels. It does not recurse."""
    for _ in range(levels):
        inner = (each.values() if isinstance(each, dict) else each for each in containers)
        if not (containers := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def checked_chat(messages: str | Sequence[Message]) -> list[Message]:
    """A copy of a conversation that awaits a reply. A string is a user's message."""
    chat = list(as_messages(messages if isinstance(messages, str) else list(messages)))
    if not (chat and all(map(is_message, chat))) or chat[-1]["role"] == "assistant":
        raise InputError("Give messages that each have a role and text content, of which the last awaits a reply.")
    keys = ("role", "content", "reasoning_content", "tool_calls")
    return [{key: message[key] for key in keys if key in message} for message in chat]
