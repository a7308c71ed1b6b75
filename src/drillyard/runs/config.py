"""Options as TOML: reading the user's file, and writing a run's own without its secrets."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from drillyard.errors import InputError
from drillyard.records import is_deeper

WITHHELD = "<not saved>"
LARGEST = 2**20  # bytes
DEEPEST = 50  # levels of tables and arrays
LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){{{DEEPEST}}}""")
SECRET_NAME = re.compile(r"(?i)(key|token|secret|passw(or)?d|credentials?|auth(orization)?|cookie)$")
SECRET_URL = re.compile(r"(?i)://[^/\s]+@|(key|token|secret|passw(or)?d|pwd)=")


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST + 1)
        if len(content) > LARGEST:
            raise InputError(f"The config file {path} is over 1 MB. Is it the right file?")
        return loads(content.decode("utf-8-sig"), f"The config file {path}")
    except OSError as error:
        raise InputError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The config file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"The config file {path} is not valid TOML: {error}.") from None


def loads(text: str, label: str) -> dict[str, Any]:
    """Raises ValueError for what is not TOML."""
    with suppress(RecursionError):
        # The parser's time and memory grow with the square of a dotted key's length.
        if not (LONG_KEY.search(text) or is_deeper([values := tomllib.loads(text)], DEEPEST)):
            repr(values)  # refuses a hexadecimal number that is too long to print, as the parser does a decimal one
            return values
    raise InputError(f"{label} is nested over {DEEPEST} levels deep. Flatten it.")


def dumps(config: Mapping[str, Any]) -> str:
    return tomli_w.dumps(_public({key: value for key, value in config.items() if value is not None}))


def withheld(value: Any, name: str = "") -> Iterator[str]:
    """The dotted names of the values that `dumps` left out."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from withheld(inner, f"{name}.{key}".lstrip("."))
    elif isinstance(value, str) and value == WITHHELD:
        yield name


def _public(value: Any, name: str = "") -> Any:
    """Secrets, and objects that TOML cannot hold, are replaced by a marker."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _public(inner, key) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        items = [_public(item, name) for item in value]
        return WITHHELD if any(True for item in items for _ in withheld(item)) else items
    if isinstance(value, str):
        return WITHHELD if SECRET_NAME.search(name) or SECRET_URL.search(value) else value
    return value if isinstance(value, bool | int | float) else WITHHELD
