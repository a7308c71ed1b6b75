"""What one client asks for, whichever way its messages come."""

from collections.abc import Sequence
from typing import Any

from drillyard.rollout.loop import Arena
from drillyard.server.messages import Act, Refusal, Reset, State, checked
from drillyard.server.session import Session


class Client:
    """It has at most one episode."""

    def __init__(self, arena: Arena, levels: Sequence[int]) -> None:
        self._arena, self._levels = arena, levels
        self._session: Session | None = None

    async def reset(self, data: object) -> dict[str, Any]:
        task = checked(Reset, data).task(self._levels)
        await self.close()
        self._session = Session(self._arena, task)
        await self._session.advance()
        return self._session.result()

    async def step(self, data: object) -> dict[str, Any]:
        action = data if isinstance(data, str) else checked(Act, data).text
        if not self._session or self._session.episode.outcome:
            raise Refusal("SESSION_ERROR", "No episode is under way. Send a reset first.")
        await self._session.advance(action)
        return self._session.result()

    async def answer(self, message: dict[str, Any]) -> dict[str, Any]:
        kind, session = message.get("type"), self._session
        if kind == "state":
            state = State(episode_id=session.id, step_count=len(session.episode.turns)) if session else State()
            return {"type": "state", "data": state.model_dump()}
        if kind not in ("reset", "step"):
            raise Refusal("UNKNOWN_TYPE", "A message's type is reset, step, state or close.")
        data = await (self.reset if kind == "reset" else self.step)(message.get("data") or {})
        return {"type": "observation", "data": data}

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._session = None
