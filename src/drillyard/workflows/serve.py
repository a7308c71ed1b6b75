"""`drillyard serve`: an environment for other programs to play."""

import os
import socket
import sys
import threading
from typing import Any

import uvicorn

from drillyard.errors import InputError
from drillyard.options import ServeOptions
from drillyard.server.app import make_app
from drillyard.server.guard import Guard
from drillyard.web import is_loopback
from drillyard.workflows.players import with_players
from drillyard.workflows.rehearsal import rehearse
from drillyard.workflows.setup import EnvLike, prepare

SHORTEST_TOKEN = 12


def serve(env: EnvLike | None = None, **given: Any) -> None:
    """Serve an environment until Ctrl-C. The keywords are the flags of `serve`."""
    setting, options = prepare(ServeOptions, env, given)
    token = os.environ.get("DRILLYARD_TOKEN", "").strip()
    if not is_loopback(options.host) and len(token) < SHORTEST_TOKEN:
        raise InputError(
            f"Other machines can reach '{options.host}', so it needs a token. "
            f"Set DRILLYARD_TOKEN to a secret of {SHORTEST_TOKEN} characters or more, for the server and its clients."
        )
    if setting.rows or setting.arena.rules.tools or any(episode.tools for episode in rehearse(setting, options)):
        raise InputError("Rows and tools cannot be served. Give the environment to `train` or `eval` itself.")
    setting = with_players(setting, options, None)
    app = Guard(make_app(setting.arena, setting.levels, options), token)
    limits: dict[str, Any] = {"ws_max_size": options.max_request_bytes, "timeout_graceful_shutdown": 3}
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", **limits))
    family, host = (socket.AF_INET6, f"[{options.host}]") if ":" in options.host else (socket.AF_INET, options.host)
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{options.port}: {error.strerror}. Change --host or --port."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name, port = setting.arena.recipe.name, listener.getsockname()[1]
        print(f"Serving {name} at http://{host}:{port} until Ctrl-C.", file=sys.stderr, flush=True)
        # On a thread, since the caller's may be running an event loop already.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            thread.join()
        except KeyboardInterrupt:
            server.should_exit = True
            thread.join()
