"""Bugs to put into correct code. Each changes one line, so that one edit undoes it."""

import io
import keyword
import random
import tokenize
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LOUD, QUIET = ("syntax", "names"), ("operators", "bounds", "logic")
# For each level, the choices for each of its bugs.
KINDS: dict[int, list[Sequence[str]]] = {1: [LOUD], 2: [QUIET], 3: [(*QUIET, "slowness"), LOUD + QUIET]}
OPPOSITES = {
    "operators": "+:- -:+ *:+ /:* //:* %:// **:* +=:-= -=:+= *=:+= //=:-= ==:!= !=:== <:> >:< <=:>= >=:<=",
    "bounds": "<:<= <=:< >:>= >=:>",
    "logic": "and:or or:and True:False False:True min:max max:min any:all all:any",
}
SWAPS = [(kind, *pair.split(":")) for kind, pairs in OPPOSITES.items() for pair in pairs.split()]


class Bug(NamedTuple):
    kind: str
    line: int  # from 0
    text: str


def planted(lines: Sequence[str], bugs: Sequence[Bug]) -> str:
    changed = {bug.line: bug.text for bug in bugs}
    return "\n".join(changed.get(number, line) for number, line in enumerate(lines))


def shuffled(lines: Sequence[str], kinds: Sequence[str], rng: random.Random) -> list[Bug]:
    """Every bug of these kinds. Each kind is as likely to come first, however many places it has."""
    found = [bug for bug in _bugs(lines, rng) if bug.kind in kinds]
    rng.shuffle(found)
    order = rng.sample(kinds, len(kinds))
    ranks = {kind: iter(range(len(found))) for kind in kinds}
    return sorted(found, key=lambda bug: (next(ranks[bug.kind]), order.index(bug.kind)))


def _bugs(lines: Sequence[str], rng: random.Random) -> Iterator[Bug]:
    tokens = list(tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline))
    tokens = [token for token in tokens if token.type in (tokenize.NAME, tokenize.OP, tokenize.NUMBER)]
    variables: dict[str, None] = {}  # the names so far that were neither called nor attributes
    for token in tokens:
        row, text = token.start[0] - 1, token.string
        before, after = lines[row][: token.start[1]], lines[row][token.end[1] :]
        changes = [(kind, new) for kind, old, new in SWAPS if old == text]
        if text in (")", "]") or (text == ":" and not after):
            changes.append(("syntax", ""))
        elif text == "==":
            changes.append(("syntax", "="))
        elif text.isdecimal():
            changes += [("bounds", str(int(text) + step)) for step in (1, -1) if int(text) + step >= 0]
        elif text in ("return", "while"):
            changes.append(("syntax", _typo(text, rng)))
        elif text == "not":
            yield Bug("logic", row, before + after.lstrip())
        elif token.type == tokenize.NAME and not keyword.iskeyword(text):
            is_variable = not (after.startswith("(") or before.endswith("."))
            if len(text) > 2 and (text in variables or not is_variable) and before.strip() != "def":
                changes.append(("names", _typo(text, rng)))
            if text in variables and len(variables) > 1:
                changes.append(("logic", rng.choice([name for name in variables if name != text])))
            if is_variable:
                variables[text] = None
        yield from (Bug(kind, row, before + new + after) for kind, new in changes)
        if text == "return" and after.strip() and _compiles(f"[{after} for _ in ()]"):
            yield Bug("slowness", row, f"{before}return [{after.strip()} for _ in range(10 ** 7)][-1]")


def _typo(word: str, rng: random.Random) -> str:
    """A letter dropped, doubled, or swapped with the one before."""
    at = rng.randrange(1, len(word))
    start, letter, end = word[:at], word[at], word[at + 1 :]
    typos = [start + end, start + letter * 2 + end, start[:-1] + letter + start[-1] + end]
    return rng.choice([typo for typo in typos if typo != word])


def _compiles(expression: str) -> bool:
    try:
        compile(expression, "", "eval")
    except SyntaxError:
        return False
    return True
