"""A client of the OpenEnv protocol. Each episode has a WebSocket of its own."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, ClassVar, cast

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from drillyard.envs.remote.base import RemoteEnv, as_text
from drillyard.errors import Unavailable, summary
from drillyard.records import TURN_RULES, Observation, Step, Task, is_message
from drillyard.web import LARGEST, Site, is_local

PATIENCE = 50.0  # seconds for an answer, within the default --env-timeout
PAUSES = (0.05, 0.1, 0.3, 1, 3, 10)  # seconds, while a full server frees a place
MOST = 16  # episodes at once on a server that does not state its capacity


class Refusal(Unavailable):
    def __init__(self, url: str, data: Mapping[str, Any]) -> None:
        super().__init__(f"{url} reports {data.get('code')}: {str(data.get('message'))[:300]}")
        self.code = data.get("code")


class OpenEnv(RemoteEnv):
    """The reply goes into `field`. Where the action has no one text field, the agent writes all of it as JSON."""

    field: ClassVar[str | None] = None
    _connection: ClientConnection | None = None

    def reset(self, task: Task) -> Observation:
        for pause in (*PAUSES, None):
            try:
                self._connection = _connect(self.site)
                return self._observe(self._ask("reset", self._choice(task)))
            except Refusal as refusal:
                self.close()
                if refusal.code != "CAPACITY_REACHED" or not pause:
                    raise
                time.sleep(pause)
        raise AssertionError

    def step(self, action: str) -> Step:
        try:
            data = {self.field: str(action)} if self.field else json.loads(action)
        except ValueError, RecursionError:
            data = None
        if not isinstance(data, dict):
            return Step("Reply with one JSON object.")
        try:
            result = self._ask("step", data)
        except Refusal as refusal:
            if refusal.code != "VALIDATION_ERROR":
                raise
            return Step("That action does not fit the schema.")
        return self._finished(result, self._observe(result))

    def close(self) -> None:
        if self._connection:
            _leave(self._connection)
        self._connection = None

    def _choice(self, task: Task) -> dict[str, Any]:
        return {"seed": task.seed} | ({"task_id": task.id} if task.id else {})

    def _observe(self, result: Mapping[str, Any]) -> Observation:
        fields = result["observation"].items()
        return as_text(
            {name: value for name, value in fields if name not in ("metadata", "reward", "done", self.truth)}
        )

    def _finished(self, result: Mapping[str, Any], observation: Observation) -> Step:
        return replace(self.to_step(result, ""), observation=observation)

    def _ask(self, kind: str, data: object) -> dict[str, Any]:
        assert self._connection
        match answer := _exchange(self.site, self._connection, {"type": kind, "data": data}):
            case {"type": "observation", "data": {"observation": dict()} as result}:
                return dict(result)
        raise self.nonsense(answer)


class Drillyard(OpenEnv):
    """Our own server also carries the rest of the contract."""

    field = "text"
    served: ClassVar[list[int]]  # its levels

    def _choice(self, task: Task) -> dict[str, Any]:
        return super()._choice(task) | {"split": task.split, "level": self.served[task.level - 1]}

    def _observe(self, result: Mapping[str, Any]) -> Observation:
        match result["observation"]:
            case {"text": str(text), "system": str(system), "rules": dict(rules)} as seen:
                vars(self).update({name: rules[name] for name in TURN_RULES if name in rules})
                self.system, self.task_id, messages = system, seen.get("task_id"), seen.get("messages")
                self.kind = seen.get("metadata", {}).get("kind")
                return messages if isinstance(messages, list) and all(map(is_message, messages)) else text
        raise self.nonsense(result)

    def _finished(self, result: Mapping[str, Any], observation: Observation) -> Step:
        step, seen = super()._finished(result, observation), result["observation"]
        if seen.get("outcome") == "out_of_turns":
            # The loop then records it as that. The server has counted the cost already.
            self.max_turns, self.timeout_reward, step = 1, 0.0, replace(step, done=False)
        return replace(step, reward=seen.get("rewards", step.reward))


def describe(site: Site, schema: Mapping[str, Any]) -> tuple[type[RemoteEnv], dict[str, Any]]:
    """The class for this server, and its attributes."""
    match schema.get("drillyard"):
        case {"levels": list(levels), "knows_success": knows, "defaults": dict(defaults)}:
            members = {
                "served": levels,
                "levels": len(levels),
                "truth": "solved" if knows else None,
            }
            return Drillyard, members | {"defaults": {key: defaults.get(key) for key in ("parallel", "max_new_tokens")}}
    fields = _properties(schema["action"])
    needed = schema["action"].get("required") or list(fields)
    field = needed[0] if len(needed) == 1 and fields.get(needed[0], {}).get("type") == "string" else None
    about = site.find("/metadata")
    lines = [str(about.get("description") or "") if isinstance(about, dict) else ""]
    lines += [] if field else [f"Reply with one JSON object, with these fields: {json.dumps(fields)}"]
    seen = _properties(schema.get("observation"))
    return OpenEnv, {
        "field": field,
        "system": "\n".join(filter(None, lines)),
        "truth": "solved" if seen.get("solved", {}).get("type") == "boolean" else None,
        "defaults": {"parallel": _capacity(site)},
    }


def _properties(schema: Any) -> dict[str, Any]:
    fields = schema.get("properties") if isinstance(schema, dict) else None
    members = fields.items() if isinstance(fields, dict) else ()
    return {name: field for name, field in members if name != "metadata" and isinstance(field, dict)}


def _capacity(site: Site) -> int:
    """Episodes move in lock step, so no more may start than the server takes at once. By default that is one."""
    with ExitStack() as stack:
        for count in range(MOST):
            stack.callback(_leave, connection := _connect(site))
            try:
                _exchange(site, connection, {"type": "state"})
            except Refusal as refusal:
                if refusal.code == "CAPACITY_REACHED":
                    return max(count, 1)
    return MOST


def _connect(site: Site) -> ClientConnection:
    url = f"ws{site.url.removeprefix('http')}/ws"
    settings: dict[str, Any] = {"proxy": None if is_local(site.url) else True, "ping_interval": None}
    try:
        opening = connect(url, additional_headers=site.headers, max_size=LARGEST, close_timeout=1, **settings)
        return cast(ClientConnection, opening.__enter__())
    except (OSError, WebSocketException) as error:
        raise Unavailable(f"{url} cannot be reached ({summary(error)})") from None


def _exchange(site: Site, connection: ClientConnection, message: Mapping[str, Any]) -> Any:
    try:
        with suppress(ConnectionClosed):  # the reason may be waiting to be read
            connection.send(json.dumps(message))
        answer = json.loads(connection.recv(PATIENCE))
    except TimeoutError:
        raise Unavailable(f"{site.url} did not answer within {PATIENCE:g} seconds") from None
    except (OSError, WebSocketException, ValueError, RecursionError) as error:
        raise Unavailable(f"{site.url} broke off ({summary(error)})") from None
    match answer:
        case {"type": "error", "data": dict(data)}:
            raise Refusal(site.url, data)
    return answer


def _leave(connection: ClientConnection) -> None:
    """The server hangs up once the place is free."""
    with connection, suppress(OSError, WebSocketException):
        connection.send('{"type": "close"}')
        connection.recv(1)
