"""Plain data as a line of text: all that passes between an answer and its tests.

Whatever the line holds, reading it runs no code and makes only built-in types. It is imported inside sandboxes.
"""

LONGEST = 2**24  # bytes in a line
SEQUENCES = {"l": list, "t": tuple, "e": set, "z": frozenset}
CONSTANTS = {"N": None, "T": True, "F": False}


class NotPlain(Exception):
    pass


def dumps(value: object) -> bytes:
    words: list[str] = []
    _write(value, words)
    return " ".join(words).encode() + b"\n"


def loads(line: bytes) -> object:
    try:
        words = line.decode("ascii").split()[::-1]
        value = _read(words)
    except ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError:
        raise NotPlain("it is not plain data") from None
    if words or not line.endswith(b"\n"):
        raise NotPlain("it is not plain data, or is over 16 MB")
    return value


def _write(value: object, words: list[str]) -> None:
    """A subclass goes as its base, without its own idea of equality."""
    if value is None or isinstance(value, bool):
        words.append(repr(value)[0])
    elif isinstance(value, int):
        words.append(f"i{int(value):x}")
    elif isinstance(value, float):
        words.append(f"f{float(value).hex()}")
    elif isinstance(value, complex):
        words.append(f"c{complex(value)}")
    elif isinstance(value, str):
        words.append(f"s{str.encode(value, errors='surrogatepass').hex()}")
    elif isinstance(value, bytes | bytearray):
        words.append(f"b{bytes(value).hex()}")
    else:
        tag, items = _members(value)
        words.append(f"{tag}{len(items)}")
        for item in items:
            _write(item, words)


def _members(value: object) -> tuple[str, list[object]]:
    if isinstance(value, dict):
        return "d", list(value.items())
    if isinstance(value, range):
        return "r", [value.start, value.stop, value.step]
    for tag, kind in SEQUENCES.items():
        if isinstance(value, kind):
            return tag, list(value)
    if hasattr(value, "__next__") or isinstance(value, type({}.keys()) | type({}.values()) | type({}.items())):
        return "g", list(value)  # type: ignore[call-overload]
    raise NotPlain(f"the type {type(value).__name__} is not plain data")


def _read(words: list[str]) -> object:
    word = words.pop()
    tag, text = word[0], word[1:]
    match tag:
        case "N" | "T" | "F":
            return CONSTANTS[word]
        case "i":
            return int(text, 16)
        case "f":
            return float.fromhex(text)
        case "c":
            return complex(text)
        case "s":
            return bytes.fromhex(text).decode(errors="surrogatepass")
        case "b":
            return bytes.fromhex(text)
    kinds = SEQUENCES | {"d": dict, "g": iter, "r": _range}
    return kinds[tag]([_read(words) for _ in range(int(text))])  # type: ignore[operator]


def _range(bounds: list[int]) -> range:
    """No longer than a list that would fit in a line, or a test could never get through it."""
    if len(numbers := range(*bounds)) > LONGEST // 2:
        raise ValueError
    return numbers
