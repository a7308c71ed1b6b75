"""A case, made from a task's seed.

Each suspect names a room, and the logs say which rooms were empty. So no reply tells anything alone, and a lie looks
like the truth: every room is named as often, in the same sentences, in shuffled order.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from drillyard.envs.detective.wording import EMPTY, HOURS, OCCUPIED, WORDINGS
from drillyard.records import Task

WITNESS = "Witness_1"
KEYCARDS, CAMERA, ALARM, BANK = ITEMS = ("keycard_log", "camera_footage", "alarm_report", "bank_statement")
MISTAKEN = 0.4  # how often the witness has seen the culprit where the culprit only claims to have been
TOPICS = {  # the first that a question matches decides the answer
    "doubt": re.compile(r"(?i)\b(lie|lied|lying|liar|truth|really|sure|empty)\b"),
    "alibi": re.compile(r"(?i)\b(where|whereabouts|alibi|doing)\b"),
    "sighting": re.compile(r"(?i)\b(see|saw|seen|notice|noticed|who)\b"),
    "money": re.compile(r"(?i)\b(money|debts?|owe|loans?|motive|bank)\b"),
}


@dataclass(frozen=True)
class Case:
    briefing: str
    suspects: tuple[str, ...]
    culprit: str
    answers: Mapping[str, Mapping[str | None, str]]  # by character and topic; None for any other
    evidence: Mapping[str, str]
    safe_room: str  # occupied, so a culprit who names it cannot be caught out
    risky_room: str

    def answer(self, character: str, question: str) -> str:
        return self.answers[character].get(topic_of(question), self.answers[character][None])


def topic_of(question: str) -> str | None:
    return next((topic for topic, words in TOPICS.items() if words.search(question)), None)


def make_case(task: Task) -> Case:
    """Each level adds a suspect. Level 2 has two logs and an innocent's false alibi, and level 3 hides the hour."""
    rng, wording, level = task.rng, WORDINGS[task.split], task.level

    def say(alternatives: str, **fields: str) -> str:
        return rng.choice(alternatives.split("|")).format(**fields)

    suspects = tuple(f"Suspect_{letter}" for letter in "ABCD"[: level + 1])
    culprit = suspects[task.seed % len(suspects)]  # so every batch is even, and gives no name a lead
    innocents = [suspect for suspect in rng.sample(suspects, len(suspects)) if suspect != culprit]
    scene, *rooms = rng.sample(wording.rooms.split(), len(suspects) + 3)
    hour, other_hour = rng.sample(HOURS, 2)
    first = {suspect: rooms.pop() for suspect in suspects}
    second = {suspect: rooms.pop() for suspect in (culprit, innocents[0]) if level > 1}  # what they say when doubted
    last = first | second
    states = dict.fromkeys([*first.values(), *second.values()], EMPTY) | {last[name]: OCCUPIED for name in innocents}

    entries = [say(wording.entry, room=room, state=state, hour=hour) for room, state in states.items()]
    if level > 2:
        opposite = {EMPTY: OCCUPIED, OCCUPIED: EMPTY}
        entries += [say(wording.entry, room=room, state=opposite[now], hour=other_hour) for room, now in states.items()]
    rng.shuffle(entries)
    half = len(entries) // 2 if level > 1 else len(entries)
    evidence = {
        KEYCARDS: "\n".join(entries[:half]),
        CAMERA: "\n".join(entries[half:]) or "The camera was off.",
        ALARM: say(wording.alarm, hour=hour),
        BANK: f"{rng.choice(suspects)} is deep in debt.",  # which all deny, and which proves nothing
    }

    seen = culprit if rng.random() < MISTAKEN else rng.choice(innocents)
    sighting = say(wording.sighting, suspect=seen, room=last[seen])
    answers = {WITNESS: {"sighting": sighting, "alibi": sighting, None: say(wording.shrug)}}
    for suspect in suspects:
        answers[suspect] = {
            "alibi": say(wording.alibi, room=first[suspect]),
            "doubt": say(wording.admission if suspect in second else wording.insistence, room=last[suspect]),
            "money": say(wording.denial),
            None: say(wording.shrug),
        }
    when = hour if level < 3 else " or ".join(sorted([hour, other_hour]))
    briefing = f"{say(wording.crimes)} in the {scene} at {when}. Suspects: {', '.join(suspects)}."
    return Case(briefing, suspects, culprit, answers, evidence, last[innocents[0]], first[culprit])
