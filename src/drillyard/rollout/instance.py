"""One instance of an environment, on a thread of its own, held to the contract.

A thread lets instances wait side by side and lets the run give up on one that hangs. One thread for the instance's
whole life suits objects that belong to the thread that made them, such as a SQLite connection.
"""

import asyncio
import inspect
import json
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from drillyard.envs.base import Env
from drillyard.envs.loading import Recipe
from drillyard.errors import DrillyardError, InputError, blame, summary
from drillyard.records import Action, Episode, Message, Observation, Rules, Step, Task, ToolCall, is_message
from drillyard.rollout.awaiting import finished
from drillyard.rollout.tools import Toolbox
from drillyard.rollout.values import added, as_columns, is_number, label, one_each, plain


@dataclass(frozen=True)
class Question:
    """A call of `ask` that waits for its answer."""

    player: str
    messages: list[Message]
    pattern: str | None
    answer: Future[str]


class Instance:
    """`submit`, `wait`, `pauses` and `questions` are for the caller's thread. The rest run inside a submitted job."""

    def __init__(self, recipe: Recipe, timeout: float, players: Collection[str] = ()) -> None:
        self._recipe, self._timeout, self._players = recipe, timeout, players
        self._asked: list[Question] = []
        self._changed = threading.Condition()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._env: Env | None = None
        self.toolbox = Toolbox(())
        self._call = ("__init__", time.monotonic())  # the latest, and when it began
        threading.Thread(target=self._serve, daemon=True).start()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.restart_clock()
        self._jobs.put((job, future))
        return future

    def restart_clock(self) -> None:
        self._call = (self._call[0], time.monotonic())

    def wait[T](self, future: Future[T]) -> T:
        if self.pauses(future):
            raise InputError(f"{self._name(self._call[0])} asks another player, which only reset, step and score can.")
        return future.result()

    def pauses(self, future: Future[Any]) -> bool:
        """Wait for the job to end, or to ask another player, and say whether it asked."""
        with self._changed:
            while not (future.done() or self._asked):
                if (left := self._call[1] + self._timeout - time.monotonic()) <= 0:
                    raise InputError(
                        f"{self._name(self._call[0])} did not return within {self._timeout:g} seconds. "
                        "Fix the hang, or raise --env-timeout."
                    )
                self._changed.wait(left)
        return not future.done()

    def questions(self) -> list[Question]:
        """Take what it has asked. The event loop comes round first, so that calls made side by side are all there."""
        finished(asyncio.sleep(0))
        with self._changed:
            questions, self._asked = self._asked, []
        return questions

    def abandon(self) -> None:
        """Let a job that waits for an answer end, so that the environment can be closed."""
        for question in self._asked:
            question.answer.cancel()

    def retire(self) -> Future[None]:
        """Close the environment and end the thread."""
        closed = self.submit(lambda: self._invoke("close") if self._env else None)
        self._jobs.put(None)
        return closed

    def build(self) -> None:
        with blame(self._name("__init__")):
            self._env = self._recipe.make()
        if self._players:
            self._env.players = self._bound_players()

    def reset(self, task: Task) -> Observation:
        # A copy of the task has a fresh random stream, and a row that is the instance's own to change.
        return self._observation(self._invoke("reset", replace(task, row=deepcopy(task.row))), "reset")

    def step(self, action: Action) -> tuple[Step, dict[str, float]]:
        """The step, and its reward as columns. Calls of tools that are functions are made here instead."""
        if not (action.tool_calls and self.toolbox.has_functions):
            return self._checked(self._invoke("step", action), "step")
        results, rewards, info = list[Message](), dict[str, float](), dict[str, Any]()
        for call in action.tool_calls:
            step, columns = self._checked(self._use(call), call.name)
            result = step.observation
            results += [{"role": "tool", "content": result}] if isinstance(result, str) else result
            rewards, info = added(rewards, columns), info | dict(step.info)
            if step.done:
                break
        return replace(step, observation=results, info=info), rewards

    def score(self, episodes: Sequence[Episode]) -> list[dict[str, float]]:
        """The columns that the environment adds for each episode. A class method needs no instance."""
        cls = self._recipe.cls
        if isinstance(inspect.getattr_static(cls, "score"), classmethod | staticmethod):
            asking = {"ask": classmethod(cls.ask), "players": self._bound_players()}  # type: ignore[arg-type]
            judge: Any = type(cls.__name__, (cls,), asking)
        else:
            self.build()
            judge = self._env
        values = one_each(self._run("score", judge.score, list(episodes)), len(episodes), self._name("score"))
        return [{} if value is None else as_columns(value, "score", self._name("score")) for value in values]

    def _use(self, call: ToolCall) -> Step:
        """The errors that wrong arguments cause are the agent's to read. Any other is a bug."""

        def attempt(job: Callable[[], Any]) -> Any:
            try:
                return finished(job())
            except (ValueError, LookupError, ArithmeticError) as error:
                if isinstance(error, DrillyardError):
                    raise
                return summary(error)

        result = self._run(call.name, attempt, partial(self.toolbox.call, call))
        if isinstance(result, Step):
            return result
        return Step(result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False), {})

    def _checked(self, step: Any, method: str) -> tuple[Step, dict[str, float]]:
        if not isinstance(step, Step):
            raise InputError(f"{self._name(method)} must return a Step, not {type(step).__name__}.")
        if not isinstance(step.info, Mapping):
            raise InputError(f"{self._name(method)} must give a dict as `info`, not {type(step.info).__name__}.")
        columns = as_columns(step.reward, "reward", self._name(method))
        observation = self._observation(step.observation, method)
        return replace(step, observation=observation, info=plain(dict(step.info))), columns

    def expert(self) -> str:
        action = self._invoke("expert")
        if not isinstance(action, str):
            raise InputError(f"{self._name('expert')} must return a string, not {type(action).__name__}.")
        return action

    def rules(self) -> Rules:
        with blame(self._recipe.cls.__name__):
            rules = Rules(**{name: getattr(self._env, name) for name in Rules.__dataclass_fields__})
        for name in ("max_turns", "levels"):
            if not (isinstance(value := getattr(rules, name), int) and value >= 1):
                raise InputError(f"{self._name(name)} must be a whole number, 1 or more, not {value!r}.")
        if not (
            isinstance(rules.system, str)
            and isinstance(rules.reminder, str)
            and isinstance(rules.action_pattern, str | None)
        ):
            raise InputError(f"{self._name('system')}, reminder and action_pattern must be strings.")
        for name in ("malformed_reward", "timeout_reward", "expert_success"):
            if not is_number(getattr(rules, name)):
                raise InputError(f"{self._name(name)} must be a finite number.")
        try:
            re.compile(rules.action_pattern or "")
        except re.error as error:
            raise InputError(f"{self._name('action_pattern')} is not a regular expression: {error}.") from None
        kind, task_id = (None if value is None else label(value) for value in (rules.kind, rules.task_id))
        if rules.tools != self.toolbox.given:
            with blame(self._name("tools")):
                self.toolbox = Toolbox(rules.tools)
        return replace(rules, kind=kind, task_id=task_id, tools=self.toolbox.schemas)

    def _bound_players(self) -> dict[str, Any]:
        return {name: partial(self._ask, name) for name in self._players}

    async def _ask(self, player: str, messages: list[Message], pattern: str | None) -> str:
        question = Question(player, messages, pattern, Future())
        with self._changed:
            self._asked.append(question)
            self._changed.notify_all()
        return await asyncio.wrap_future(question.answer)

    def _serve(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:  # noqa: BLE001  # `wait` raises it in the caller's thread
                future.set_exception(error)
            with self._changed:
                self._changed.notify_all()

    def _invoke(self, method: str, *arguments: object) -> Any:
        return self._run(method, getattr(self._env, method), *arguments)

    def _run(self, name: str, function: Callable[..., Any], *arguments: object) -> Any:
        self._call = (name, time.monotonic())
        with blame(self._name(name)):
            return finished(function(*arguments))

    def _observation(self, value: Any, method: str) -> Observation:
        if isinstance(value, str):
            return value
        if isinstance(value, list) and all(map(is_message, value)):
            return [plain(message) for message in value]
        raise InputError(
            f"{self._name(method)} gave {type(value).__name__} as its observation. "
            "Give a string, or a list of messages that each have a role and text content."
        )

    def _name(self, member: str) -> str:
        return f"{self._recipe.cls.__name__}.{member}"
