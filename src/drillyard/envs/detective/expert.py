"""A scripted detective. It reads only the briefing and the replies that it got."""

import re
import zlib
from collections.abc import Mapping

from drillyard.envs.detective import actions
from drillyard.envs.detective.case import ALARM, CAMERA, KEYCARDS
from drillyard.envs.detective.wording import OCCUPIED, ROOMS

WHERE, DOUBT = "Where were you?", "Is that the truth?"
HOUR = re.compile(r"\dpm")


def deduce(briefing: str, replies: Mapping[str, str]) -> str:
    """The next action. `replies` are by the action that brought each."""
    suspects, hours = re.findall(r"Suspect_[A-Z]", briefing), HOUR.findall(briefing)
    logs = [actions.request(item) for item in (KEYCARDS, CAMERA)[: len(suspects) - 1]]
    alibis = {suspect: actions.question(suspect, WHERE) for suspect in suspects}
    for action in [actions.request(ALARM)] * (len(hours) > 1) + logs + list(alibis.values()):
        if action not in replies:
            return action

    (hour,) = HOUR.findall(replies[actions.request(ALARM)]) if len(hours) > 1 else hours
    entries = [line for log in logs for line in replies[log].splitlines() if hour in line and OCCUPIED in line]
    occupied = _rooms(" ".join(entries))
    doubted = [suspect for suspect in suspects if not _rooms(replies[alibis[suspect]]) & occupied]
    for suspect in list(doubted):
        if len(doubted) > 1:
            if (action := actions.question(suspect, DOUBT)) not in replies:
                return action
            if _rooms(replies[action]) & occupied:
                doubted.remove(suspect)
    doubted = doubted or suspects  # a culprit who is not scripted may have an alibi that holds
    return actions.accusation(doubted[zlib.crc32(briefing.encode()) % len(doubted)])


def _rooms(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower())) & ROOMS
