"""What the clients of both protocols share."""

import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from drillyard.envs.base import Env
from drillyard.errors import InputError, Unavailable
from drillyard.records import Step
from drillyard.web import Site


class RemoteEnv(Env):
    """Neither protocol tells success, so `solved` names a field that does, where the server has one."""

    site: ClassVar[Site]
    asks = ()
    truth: str | None = None

    def __init__(self, solved: str | None = None, turns: int | None = None, system: str | None = None) -> None:
        self.truth = solved or self.truth
        self.knows_success = bool(self.truth)
        self.max_turns = self.max_turns if turns is None else turns
        self.system = self.system if system is None else system

    def to_step(self, result: Mapping[str, Any], observation: str) -> Step:
        """A reward of null is 0."""
        reward, done = 0 if result.get("reward") is None else result["reward"], result.get("done")
        if not (isinstance(reward, int | float) and abs(reward) < math.inf and isinstance(done, bool)):
            raise self.nonsense(result)
        places = [place for place in (result.get("info"), result.get("observation"), result) if isinstance(place, dict)]
        found = [place[self.truth] for place in places if self.truth in place]
        if self.truth and done and not (found and found[0] in (True, False, None)):
            raise InputError(f"The server's last step has no true or false '{self.truth}'. Check -e solved=FIELD.")
        return Step(observation, float(reward), done, solved=bool(found) and found[0] == 1)

    def nonsense(self, answer: object) -> Unavailable:
        said = self.site.scrubbed(json.dumps(answer).encode())[:120]
        return Unavailable(f"{self.site.url} sent something that its protocol does not allow: {said}")


def as_text(fields: Mapping[str, Any]) -> str:
    """A lone field's value, or else a line for each."""
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    return "".join(texts.values()) if len(texts) == 1 else "\n".join(f"{name}: {text}" for name, text in texts.items())
