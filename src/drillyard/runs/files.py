"""Writing that a kill or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT = ".draft-"  # before the name of what is being written


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, as a file or a folder, which then takes the place of `path`."""
    draft, old = path.with_name(DRAFT + path.name), path.with_name(f".old-{path.name}")
    _remove(draft)
    try:
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        if path.is_dir():
            _remove(old)
            path.rename(old)
        draft.replace(path)
    finally:
        _remove(draft)
    _remove(old)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
