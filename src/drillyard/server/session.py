"""One client's episode. It is the usual rollout loop on a thread, with a policy that waits for the client."""

import asyncio
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from drillyard.errors import InputError, Unavailable
from drillyard.policies.base import View
from drillyard.records import TURN_RULES, Episode, Reply, Rules, Task, as_messages
from drillyard.rollout.loop import Arena


class _Left(Exception):
    """The client has gone."""


class Session:
    """Its methods are for the server's event loop."""

    def __init__(self, arena: Arena, task: Task) -> None:
        self.id, self.episode = uuid.uuid4().hex, Episode(task)
        self._rules: Rules | None = None
        self._loop = asyncio.get_running_loop()
        self._actions: SimpleQueue[str | None] = SimpleQueue()
        self._news: asyncio.Queue[tuple[Episode, Rules | None] | Exception] = asyncio.Queue()
        self._thread = threading.Thread(target=self._play, args=(arena, task), daemon=True)
        self._thread.start()

    async def advance(self, action: str | None = None) -> None:
        """Wait for the opening, or for what comes of an action."""
        if action is not None:
            self._actions.put(action)
        if isinstance(news := await self._news.get(), Exception):
            self.episode = Episode(self.episode.task, outcome="unavailable", fault=str(news))
            raise news
        self.episode, self._rules = news

    async def close(self) -> None:
        self._actions.put(None)
        await asyncio.to_thread(self._thread.join)

    def result(self) -> dict[str, Any]:
        """As OpenEnv has it. A step's `info` stays here, since it may hold the answer."""
        episode = self.episode
        turn = episode.turns[-1] if episode.turns else None
        seen = turn.observation if turn else episode.opening
        observation = {
            "text": "\n".join(message["content"] for message in as_messages(seen)),
            "messages": None if isinstance(seen, str) else seen,
            "system": episode.system,
            "rules": {name: getattr(self._rules, name) for name in TURN_RULES} if self._rules else {},
            "rewards": dict(turn.rewards) if turn else {},
            "solved": episode.solved,
            "outcome": episode.outcome,
            "metadata": {"kind": episode.kind},
            "task_id": episode.task_id,
        }
        reward = sum(turn.rewards.values()) if turn else None
        return {"observation": observation, "reward": reward, "done": episode.outcome is not None}

    def _play(self, arena: Arena, task: Task) -> None:
        def tell(news: tuple[Episode, Rules | None] | Exception) -> None:
            with suppress(RuntimeError):  # the server has shut down
                self._loop.call_soon_threadsafe(self._news.put_nowait, news)

        def client(views: Sequence[View]) -> list[Reply]:
            if views[0].episode.tools:
                raise InputError("This environment has tools, which the protocol cannot carry. Run it in place.")
            tell((views[0].episode, views[0].rules))
            if (action := self._actions.get()) is None:
                raise _Left
            return [Reply(action)]

        try:
            (episode,) = arena.play([task], client, task.key)
            tell((episode, None) if episode.fault is None else Unavailable(episode.fault))
        except _Left:
            pass
        except Exception as error:  # noqa: BLE001  # `advance` raises it
            tell(error)
