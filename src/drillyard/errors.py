"""Faults with a message that is meant for the user."""

import difflib
from collections.abc import Iterable


class DrillyardError(Exception):
    """A fault whose message names the cause and the fix. The command line exits with status 1."""


class InputError(DrillyardError):
    """The user's options, model or environment are wrong. The command line exits with status 2."""


class Unavailable(DrillyardError):
    """Raised by an environment for a fault that is not the agent's. The episode is set aside and counted."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one."""
    names = list(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return InputError(f"Unknown {what} '{name}'. Did you mean '{nearest[0]}'?")
    return InputError(f"Unknown {what} '{name}'. Known: {', '.join(names) or 'none'}.")


def summary(error: BaseException) -> str:
    """The first line of an error, with its type."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
