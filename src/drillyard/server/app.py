"""The OpenEnv protocol. An episode lives on a WebSocket, and plain HTTP keeps none but the arena's."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from drillyard.envs.code.env import Code
from drillyard.errors import DrillyardError
from drillyard.options import ServeOptions
from drillyard.rollout.loop import Arena
from drillyard.server.arena import PlainArena
from drillyard.server.client import Client
from drillyard.server.messages import Act, Observed, Refusal, Reset, State, checked, parsed


def make_app(arena: Arena, levels: Sequence[int], options: ServeOptions) -> FastAPI:
    app, clients = FastAPI(openapi_url=None), set[Client]()
    env = arena.recipe.make() if issubclass(arena.recipe.cls, Code) else None
    plain = PlainArena(env, options.idle_timeout) if isinstance(env, Code) else None

    @asynccontextmanager
    async def seated() -> AsyncIterator[Client]:
        if len(clients) >= options.max_episodes:
            raise Refusal("CAPACITY_REACHED", f"All {options.max_episodes} places are taken. Try again later.")
        clients.add(client := Client(arena, levels))
        try:
            yield client
        finally:
            await client.close()
            clients.remove(client)

    async def read(request: Request) -> dict[str, Any]:
        content = bytearray()
        async with asyncio.timeout(options.idle_timeout):
            async for chunk in request.stream():
                content += chunk
                if len(content) > options.max_request_bytes:
                    raise Refusal("TOO_LARGE", f"A request is at most {options.max_request_bytes:,} bytes.")
        return parsed(bytes(content))

    @app.websocket("/ws")
    async def socket(connection: WebSocket) -> None:
        await connection.accept()
        with suppress(WebSocketDisconnect):
            try:
                async with seated() as client:
                    await _converse(connection, client, options.idle_timeout)
            except Refusal as refusal:
                await connection.send_text(json.dumps({"type": "error", "data": refusal.body}))
            await connection.close()

    @app.post("/reset")
    async def reset(request: Request) -> Response:
        data = await read(request)
        with _reported():
            if plain:
                return _json(await asyncio.to_thread(plain.reset, checked(Reset, data).task(levels)))
            async with seated() as client:
                return _json(await client.reset(data))

    @app.post("/step")
    async def step(request: Request) -> Response:
        data = await read(request)
        with _reported():
            action = data["action"] if isinstance(data.get("action"), dict) else data
            if plain:
                return _json(await asyncio.to_thread(plain.step, checked(Act, action).text))
            async with seated() as client:
                await client.reset(data)
                return _json(await client.step(action))

    pages = _pages(arena, levels, options)

    @app.get("/{name}")
    async def page(name: str) -> Response:
        return _json(pages[name]) if name in pages else _json({"message": f"The pages are {', '.join(pages)}."}, 404)

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return _json(refusal.body, refusal.status)

    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(TimeoutError)
    async def unfinished(request: Request, error: Exception) -> Response:
        return _json({"message": "The request was not finished."}, 408)

    return app


def _pages(arena: Arena, levels: Sequence[int], options: ServeOptions) -> dict[str, Any]:
    """What GET gives, by name."""
    defaults = {"parallel": min(options.max_episodes, options.parallel), "max_new_tokens": options.max_new_tokens}
    facts = {"levels": list(levels), "knows_success": arena.rules.knows_success, "defaults": defaults}
    shapes: dict[str, type[BaseModel]] = {"action": Act, "observation": Observed, "state": State}
    return {
        "health": {"status": "healthy"},
        "state": State().model_dump(),
        "schema": {name: shape.model_json_schema() for name, shape in shapes.items()} | {"drillyard": facts},
        "metadata": {"name": arena.recipe.cls.__name__, "description": arena.rules.system},
    }


async def _converse(connection: WebSocket, client: Client, idle_timeout: float) -> None:
    while True:
        try:
            frame = await asyncio.wait_for(connection.receive(), idle_timeout)
        except TimeoutError:
            raise Refusal("SESSION_ERROR", f"The episode was closed after {idle_timeout:g} idle seconds.") from None
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        try:
            with _reported():
                if (message := parsed(frame.get("text") or frame.get("bytes") or "")).get("type") == "close":
                    return
                answer = await client.answer(message)
        except Refusal as refusal:
            answer = {"type": "error", "data": refusal.body}
        await connection.send_text(json.dumps(answer))


@contextmanager
def _reported() -> Iterator[None]:
    """An environment's fault goes to its client, and the server carries on."""
    try:
        yield
    except DrillyardError as error:
        raise Refusal("EXECUTION_ERROR", str(error)) from error


def _json(value: object, status: int = 200) -> Response:
    """In ASCII, which can also carry half a surrogate pair."""
    return Response(json.dumps(value), status, media_type="application/json")
