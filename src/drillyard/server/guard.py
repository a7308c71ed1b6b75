"""Who may talk to the server at all."""

import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from drillyard.web import is_loopback


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        await (JSONResponse({"message": refusal[1]}, refusal[0]) if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return 403, "Requests from web pages of another origin are refused."
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            known = scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode())
            return None if known else (401, "Send the server's DRILLYARD_TOKEN as `Authorization: Bearer TOKEN`.")
        # A page can point its own name at this machine, and is then of the same origin.
        local = is_loopback(re.sub(r":\d+$", "", host).strip("[]"))
        return None if local else (403, "Without a token, this server answers only to a loopback address.")
