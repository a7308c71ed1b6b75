"""An answer is the whole code, fenced or not, or an edit of one line."""

import re
import textwrap

EDIT = re.compile(r"(?im)^ *`?line +([0-9]{1,6}) *: ?(.*[^`\s]|)")
FENCE = re.compile(r"^ *```[^\n`]*\n(.*?)(?:^ *```|```\s*\Z|\Z)", re.MULTILINE | re.DOTALL)
DEFINES = re.compile(r"^[ \t]*(def \w|\w+ *= *lambda\b|from [\w.]+ import )", re.MULTILINE)


class Unusable(Exception):
    """The answer changes nothing. The message is for the agent."""


def applied(answer: str, code: str) -> tuple[str, bool]:
    """The code after the answer, and whether that was an edit. Of several fences, the last with a function counts."""
    answer = answer.replace("\r\n", "\n")
    blocks = FENCE.findall(answer) or [answer]
    text = textwrap.dedent(next((block for block in reversed(blocks) if DEFINES.search(block)), blocks[0]))
    if DEFINES.search(text):
        return text.strip("\n").rstrip(), False
    if not (edits := EDIT.findall(answer)):
        raise Unusable("That is neither an edit nor the whole code.")
    lines = code.split("\n")
    for number, new in edits:
        if not 1 <= int(number) <= len(lines):
            raise Unusable(f"There is no line {number}.")
        lines[int(number) - 1] = new if new[:1].isspace() else _indent(lines[int(number) - 1]) + new
    return "\n".join(lines), True


def toward(fix: str, code: str) -> str:
    """The answer that leads to `fix`: an edit where two will do, or else the whole of it."""
    lines, wanted = code.split("\n"), fix.split("\n")
    changes = [
        (number, old, new) for number, (old, new) in enumerate(zip(lines, wanted, strict=False), 1) if old != new
    ]
    if len(lines) == len(wanted) and 0 < len(changes) <= 2 and all(_indent(a) == _indent(b) for _, a, b in changes):
        return f"LINE {changes[0][0]}: {changes[0][2].lstrip()}"
    return f"```python\n{fix}\n```"


def listing(code: str) -> str:
    return "\n".join(f"{number}: {line}" for number, line in enumerate(code.split("\n"), 1))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
