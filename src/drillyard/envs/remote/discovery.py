"""From a URL to an environment class, by asking the server what it is."""

import os
from typing import Any

from drillyard.envs.base import Env
from drillyard.envs.remote import arena, openenv
from drillyard.errors import Unavailable
from drillyard.web import Refused, Site

PATIENCE = 60.0  # seconds for an answer


def discover(url: str) -> type[Env]:
    """A server that has OpenEnv's /schema speaks that protocol, and any other the arena's."""
    site = Site(
        url.replace("ws", "http", url.startswith("ws")).removesuffix("/ws"), os.environ.get("DRILLYARD_TOKEN"), PATIENCE
    )
    try:
        schema = site.find("/schema")
        base: type[Env]
        members: dict[str, Any]
        if isinstance(schema, dict) and isinstance(schema.get("action"), dict):
            base, members = openenv.describe(site, schema)
        else:
            base, members = arena.describe(site)
    except Unavailable as fault:
        locked = isinstance(fault, Refused) and fault.status == 401
        advice = "Set DRILLYARD_TOKEN to the server's." if locked else "Is it an OpenEnv or arena server, and running?"
        raise Unavailable(f"{str(fault).rstrip('.')}. {advice}") from None
    return type("Remote", (base,), members | {"site": site})
