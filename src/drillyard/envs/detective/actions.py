"""The three actions of a detective."""

import re
from collections.abc import Sequence

from drillyard.envs.detective.case import ITEMS, WITNESS

FORMATS = (
    "ACTION: accuse | TARGET: Suspect_A\n"
    "ACTION: request_evidence | ITEM: keycard_log\n"
    "ACTION: ask_question | TARGET: Suspect_A | CONTENT: <question>"
)


def pattern(suspects: Sequence[str]) -> str:
    names = "|".join(suspects)
    return (
        rf"ACTION: (ask_question \| TARGET: ({names}|{WITNESS}) \| CONTENT: [ -{{}}~]{{1,100}}"
        rf"|request_evidence \| ITEM: ({'|'.join(ITEMS)})|accuse \| TARGET: ({names}))"
    )


def parse(action: str) -> tuple[str, str, str]:
    """The verb, whom or what it is about, and any question, of an action that fits the pattern."""
    verb, subject, *question = re.findall(r"[A-Z]+: ([^|]*?)(?: \| |$)", action)
    return verb, subject, "".join(question)


def question(target: str, text: str) -> str:
    return f"ACTION: ask_question | TARGET: {target} | CONTENT: {text}"


def request(item: str) -> str:
    return f"ACTION: request_evidence | ITEM: {item}"


def accusation(suspect: str) -> str:
    return f"ACTION: accuse | TARGET: {suspect}"
