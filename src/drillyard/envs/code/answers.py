"""An answer is the whole code, fenced or not, or an edit of one line."""

import re
import textwrap

EDIT = re.compile(r"(?i)line +([0-9]{1,6}) *: ?(.*)")
FENCE = re.compile(r"^ *```[^\n`]*\n(.*?)(?:^ *```|```\s*\Z|\Z)", re.MULTILINE | re.DOTALL)
DEFINES = re.compile(r"^\s*def ", re.MULTILINE)


class Unusable(Exception):
    """The answer changes nothing. The message is for the agent."""


def applied(answer: str, code: str) -> tuple[str, bool]:
    """The code after the answer, and whether that was an edit. Of several fences, the last with a function counts."""
    answer = answer.replace("\r\n", "\n")
    blocks = FENCE.findall(answer) or [answer]
    text = textwrap.dedent(next((block for block in reversed(blocks) if DEFINES.search(block)), blocks[0]))
    first, _, rest = text.strip().partition("\n")
    if (edit := EDIT.fullmatch(first)) and not DEFINES.search(rest):
        lines, number, new = code.split("\n"), int(edit[1]), edit[2].rstrip()
        if not 1 <= number <= len(lines):
            raise Unusable(f"There is no line {number}.")
        lines[number - 1] = new if new[:1].isspace() else _indent(lines[number - 1]) + new
        return "\n".join(lines), True
    if not re.search(r"\b(def|lambda|import)\b", text):
        raise Unusable("That is neither an edit nor the whole code.")
    return text.strip("\n").rstrip(), False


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
