"""JSON over HTTP, with a limit on the time and the size of every answer."""

import ipaddress
import json
import time
from typing import Any
from urllib.parse import urlsplit

import httpx2

from drillyard.errors import InputError, Unavailable, summary

LARGEST = 2**24  # bytes in an answer


class Refused(Unavailable):
    """The server answered with an error."""

    def __init__(self, url: str, status: int, text: str, pause: str = "") -> None:
        super().__init__(f"{url} answered {status}: {' '.join(text.split())[:200]}")
        self.status, self.text, self.pause = status, text, float(pause) if pause.isdecimal() else 0.0


class Site:
    """Threads may share it. `key` goes to this address alone, since no redirect is followed, and into no message."""

    def __init__(self, url: str, key: str | None, seconds: float) -> None:
        self.url, self._key, self._seconds = checked_url(url), (key or "").strip(), seconds
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The key for {url} has characters that a header cannot hold. Copy it again.")
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx2.Client(headers=self.headers, timeout=seconds, trust_env=not is_local(url))

    def ask(self, path: str, body: Any = None) -> Any:
        """GET, or POST with a body."""
        url, content, deadline = self.url + path, bytearray(), time.monotonic() + self._seconds
        request: dict[str, Any] = {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}}
        try:
            with (
                self._client.stream("GET", url) if body is None else self._client.stream("POST", url, **request) as got
            ):
                for chunk in got.iter_bytes():
                    content += chunk
                    if len(content) > LARGEST:
                        raise Unavailable(f"{url} sent over 16 MB")
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("")
        except httpx2.TimeoutException:
            raise Unavailable(f"{url} did not answer within {self._seconds:g} seconds") from None
        except httpx2.HTTPError as error:
            raise Unavailable(f"{url} cannot be reached ({summary(error)})") from None
        if not got.is_success:
            raise Refused(url, got.status_code, self.scrubbed(content), got.headers.get("Retry-After", ""))
        try:
            return json.loads(content)
        except ValueError, RecursionError:
            raise Unavailable(f"{url} did not answer in JSON: {self.scrubbed(content)[:80]!r}") from None

    def find(self, path: str) -> Any:
        """GET a page that not every server has. None where this one does not."""
        try:
            return self.ask(path)
        except Refused as refusal:
            if refusal.status in (404, 405, 501):
                return None
            raise

    def scrubbed(self, content: bytes | bytearray) -> str:
        text = content.decode(errors="replace")
        return text.replace(self._key, "<key>") if self._key else text


def checked_url(url: str) -> str:
    try:
        parts = httpx2.URL(url)
    except httpx2.InvalidURL:
        raise InputError("The server's address is not a URL, such as http://localhost:8000.") from None
    if parts.userinfo or parts.query:
        raise InputError("A server's URL is saved with the run. Put its key in an environment variable instead.")
    if parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) > 65535:
        raise InputError(f"'{url}' is not a URL, such as http://localhost:8000.")
    return url.rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")
