"""What a fault is: templates for breaking a workspace, checking it, reporting the error and fixing it."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from drillyard.errors import InputError
from drillyard.records import Split

MOST_PARTS = 5  # the smallest split has names for this many


@dataclass(frozen=True)
class Fault:
    """Every text but `id` and `error_type` is a `str.format` template over the task's names and values."""

    id: str
    error_type: str
    setup: str  # shell that breaks the workspace
    check: str  # shell that succeeds once the fault is gone
    messages: Sequence[str]  # the last two word test tasks, the one before them validation tasks, the rest training
    fix: str  # the expert's command
    look: str | None = None  # the expert's command before that, where the message does not tell enough
    clue: str | None = None  # the line of its output that tells the rest

    def __post_init__(self) -> None:
        if len(self.messages) < 4:
            raise InputError(f"The fault '{self.id}' needs 4 messages or more, so that each split has its own.")

    @property
    def level(self) -> int:
        return 2 if self.look else 1

    def uses(self, programs: Sequence[str]) -> bool:
        return any(program in re.findall(r"\w+", f"{self.setup} {self.check} {self.fix}") for program in programs)

    def wordings(self, split: Split) -> Sequence[str]:
        return {"train": self.messages[:-3], "validation": self.messages[-3:-2], "test": self.messages[-2:]}[split]

    def advise(self, error: str, output: str) -> str | None:
        """The next command, from the error on screen and the last command's output. None for another fault's error."""
        fields = next(filter(None, (_read(f"{self.error_type}: {text}", error, {}) for text in self.messages)), None)
        if fields is None:
            return None
        known = fields.groupdict()
        if self.look:
            if not (clue := _read(self.clue or "", output, known)):
                return self.look.format(**known)
            known |= clue.groupdict()
        return self.fix.format(**known)


@dataclass(frozen=True)
class Chain:
    """Several faults at once. Each shows only when those before it are fixed."""

    id: str
    parts: Sequence[Fault]
    level = 3

    def __post_init__(self) -> None:
        if not 2 <= len(self.parts) <= MOST_PARTS:
            raise InputError(f"The chain '{self.id}' needs 2 to {MOST_PARTS} faults.")

    @property
    def error_type(self) -> str:
        return self.parts[0].error_type

    def uses(self, programs: Sequence[str]) -> bool:
        return any(part.uses(programs) for part in self.parts)


def _read(template: str, text: str, known: Mapping[str, str]) -> re.Match[str] | None:
    """The reverse of `format`: find a line that fits the template, with the `known` fields filled in."""
    pattern = ""
    for literal, field, _, _ in string.Formatter().parse(template):
        pattern += re.escape(literal)
        if field and field in known:
            pattern += re.escape(known[field])
        elif field:
            pattern += rf"(?P={field})" if f"<{field}>" in pattern else rf"(?P<{field}>[\w.]+)"
    return re.search(f"^{pattern}$", text, re.MULTILINE)
