"""Calls of the user's code, which may be async, from threads that are not."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from functools import cache
from typing import Any

_LOOP_LOCK = threading.Lock()


def finished(result: Any) -> Any:
    """The result of a call that may have been async."""
    if not inspect.isawaitable(result):
        return result
    with _LOOP_LOCK:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for every async method, so that instances can share a client. It is never the caller's own loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
