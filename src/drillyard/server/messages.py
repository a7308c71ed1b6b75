"""What clients may send, and the errors that they get."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from drillyard.records import Split, Task
from drillyard.rollout.tasks import SPAN

STATUS = {"CAPACITY_REACHED": 503, "EXECUTION_ERROR": 500, "SESSION_ERROR": 409, "TOO_LARGE": 413}


class Refusal(Exception):
    """`code` is one of OpenEnv's."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.body, self.status = {"message": message, "code": code}, STATUS.get(code, 422)


class Reset(BaseModel):
    seed: int | None = Field(None, ge=0, lt=2**63)
    split: Split = "train"
    level: int | None = None
    task_id: str | None = Field(None, max_length=1000)

    def task(self, levels: Sequence[int]) -> Task:
        if self.level is not None and self.level not in levels:
            raise Refusal("VALIDATION_ERROR", f"There is no level {self.level} here. Choose from {list(levels)}.")
        seed = secrets.randbelow(SPAN) if self.seed is None else self.seed
        return Task(seed, self.split, self.level or levels[0], self.task_id)


class Act(BaseModel):
    """What the agent says."""

    text: str = Field(validation_alias=AliasChoices("text", "action", "message", "proposed_fix"))


class Observed(BaseModel):
    text: str
    messages: list[dict[str, Any]] | None = Field(description="the same, where it is a list of chat messages")
    system: str
    rules: dict[str, Any] = Field(description="for the next turn, such as the action_pattern that it must match")
    rewards: dict[str, float]
    solved: bool
    outcome: str | None
    metadata: dict[str, Any] = Field(description="not for the agent: `kind` groups the results")
    task_id: str | None


class State(BaseModel):
    episode_id: str | None = None
    step_count: int = 0


def parsed(content: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(content or "{}")
    except ValueError, RecursionError:
        raise Refusal("INVALID_JSON", "The request is not valid JSON.") from None
    if not isinstance(value, dict):
        raise Refusal("VALIDATION_ERROR", "The request must be a JSON object.")
    return value


def checked[M: BaseModel](kind: type[M], value: object) -> M:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal("VALIDATION_ERROR", f"{'.'.join(map(str, first['loc'])) or 'data'}: {first['msg']}.") from None
