"""A scripted detective. It reads only the briefing and the replies that it got."""

import re
import zlib
from collections.abc import Mapping
from itertools import pairwise

from drillyard.envs.detective import actions
from drillyard.envs.detective.case import ALARM, CAMERA, KEYCARDS
from drillyard.envs.detective.wording import EMPTY, OCCUPIED, ROOMS

WHERE = "Where were you?"
HOUR = re.compile(r"\dpm")


def deduce(briefing: str, replies: Mapping[str, str], thorough: bool = False) -> str:
    """The next action. `replies` are by the action that brought each.

    Each alibi is put to its suspect with what the logs say, and whom that points to. This spells out the steps,
    which a small model cannot learn from the accusation alone. Unless `thorough`, the last one left is accused unheard.
    """
    suspects, hours = re.findall(r"Suspect_[A-Z]", briefing), HOUR.findall(briefing)
    logs = [actions.request(item) for item in (KEYCARDS, CAMERA)[: len(suspects) - 1]]
    for action in [actions.request(ALARM)] * (len(hours) > 1) + logs:
        if action not in replies:
            return action

    (hour,) = HOUR.findall(replies[actions.request(ALARM)]) if len(hours) > 1 else hours
    entries = [line for log in logs for line in replies[log].splitlines() if hour in line and OCCUPIED in line]
    occupied = _rooms(" ".join(entries))
    for suspect, following in pairwise([*suspects, "Nobody"] if thorough else suspects):
        if (action := actions.question(suspect, WHERE)) not in replies:
            return action
        rooms = _rooms(replies[action])
        room = min(rooms & occupied or rooms or {"room"})
        state, doubted = (OCCUPIED, following) if room in occupied else (EMPTY, suspect)
        action = actions.question(suspect, f"The {room} was {state}. {doubted} lied?")
        if action not in replies:
            return action
        if not (rooms | _rooms(replies[action])) & occupied:
            return actions.accusation(suspect)
    # A culprit who is not scripted may have an alibi that holds.
    return actions.accusation(suspects[zlib.crc32(briefing.encode()) % len(suspects) if thorough else -1])


def _rooms(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower())) & ROOMS
