"""Faults with a message that is meant for the user."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class DrillyardError(Exception):
    """A fault whose message names the cause and the fix. The command line exits with status 1."""


class InputError(DrillyardError):
    """The user's options, model or environment are wrong. The command line exits with status 2."""


class TooLong(InputError):
    """A prompt and its reply do not fit the context."""


class MissingColumn(InputError, KeyError):
    """A row lacks a column that was read."""

    __str__ = Exception.__str__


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


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Around the user's own code: a bug there stops the run with a short error that says where it is."""
    try:
        yield
    except DrillyardError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_foreign(frame.filename)]
        frames.sort(key=lambda frame: "site-packages" in frame.filename)  # the user's own file before a library's
        where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
        raise InputError(f"{what} raised {summary(error)}{where}") from error


def _is_foreign(file: str) -> bool:
    """Neither this package nor the standard library."""
    path, library = Path(file), Path(traceback.__file__).parent
    standard = file.startswith("<frozen") or (path.is_relative_to(library) and "site-packages" not in path.parts)
    return not (standard or path.is_relative_to(Path(__file__).parent))
