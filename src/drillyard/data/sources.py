"""From a file, a folder or a Hub data set's name to its data files, with the split and the agent of each."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

lazy from httpx2 import TransportError
lazy from huggingface_hub import hf_hub_download, list_repo_files
lazy from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from drillyard.data.files import READERS
from drillyard.errors import DrillyardError, InputError, summary
from drillyard.records import Split

SPLITS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json"}
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Source:
    path: Path
    label: str  # in messages
    split: Split | None = "train"  # None for a file that cannot be read
    agent: str | None = None


def lasting_name(data: str) -> str:
    """A name that finds the same data from any folder."""
    path = Path(os.path.expanduser(data))
    return os.path.abspath(path) if path.exists() else data


def find_sources(data: str, only: str | None, cache: str | None) -> list[Source]:
    """`only` is a pattern for the files' paths within a folder or a data set."""
    path = Path(os.path.expanduser(data))
    if path.is_dir():
        files, others = _data_files(data, _walk(path.resolve()), only)
        sources = [Source(path / file, str(Path(data, file)), *meaning) for file, meaning in _meanings(files).items()]
        return sources + [Source(path / file, str(Path(data, file)), None) for file in others]
    if path.exists():
        if only:
            raise InputError(f"--files chooses within a folder or a data set, and {data} is one file. Leave it out.")
        return [Source(path, data)]
    if path.suffix.lower() in READERS or not HUB_NAME.fullmatch(data):
        raise InputError(f"{data} does not exist. Give a data file, a folder, or a Hub data set as owner/name.")
    return _from_hub(data, only, cache)


def _walk(path: Path) -> Iterator[str]:
    """Links are followed, except back to a folder on the way to them."""
    for name, folders, files in os.walk(path, followlinks=True):
        folder = Path(name)
        passed = {each.resolve() for each in (folder, *folder.parents)}
        folders[:] = [each for each in folders if (folder / each).resolve() not in passed]
        yield from ((folder / file).relative_to(path).as_posix() for file in files)


def _from_hub(name: str, only: str | None, cache: str | None) -> list[Source]:
    """The data set's own files are read, so no loader changes their text and none of its code runs."""
    try:
        files, others = _data_files(name, list_repo_files(name, repo_type="dataset"), only)
        meanings = _meanings(files)
        if not only and len(subsets := sorted({folder or "data" for _, folder in meanings.values()})) > 1:
            raise InputError(f"{name} has several parts. Choose one, as in --files '*{subsets[-1]}/*'.")
        paths = [hf_hub_download(name, file.as_posix(), repo_type="dataset", cache_dir=cache) for file in files]
    except (HfHubHTTPError, HFValidationError) as error:
        raise InputError(f"{name} is no file or folder, nor a data set that you can see on the Hub.") from error
    except (TransportError, OfflineModeIsEnabled) as error:
        raise DrillyardError(f"{name} is no file or folder, and the Hub cannot be reached. {summary(error)}") from error
    pairs = zip(paths, files, strict=True)
    sources = [Source(Path(path), f"{name}/{file}", meanings[file][0]) for path, file in pairs]
    return sources + [Source(Path(file), f"{name}/{file}", None) for file in others]


def _data_files(data: str, names: Iterable[str], only: str | None) -> tuple[list[PurePosixPath], list[PurePosixPath]]:
    """The files that can be read, and others that may hold data."""
    chosen = [
        file
        for file in map(PurePosixPath, sorted(names))
        if file.name not in NOT_DATA
        and file.suffix.lower() not in ("", ".md", ".py")
        and not any(part.startswith((".", "__")) for part in file.parts)
        and fnmatch(str(file), only or "*")
    ]
    if not (files := [file for file in chosen if file.suffix.lower() in READERS]):
        raise InputError(f"{data} has no file {f'like {only} ' if only else ''}that ends in {', '.join(READERS)}.")
    return files, [file for file in chosen if file.suffix.lower() not in READERS]


def _meanings(files: list[PurePosixPath]) -> dict[PurePosixPath, tuple[Split, str | None]]:
    """Each file's split, and its first folder that is no split.

    Names such as dev and test may be those of agents. They are splits for certain beside something called train.
    """
    beside = {file.parts[:depth] for file in files for depth, part in enumerate(file.parts) if "train" in _splits(part)}
    meanings = {}
    for file in files:
        folders = {
            part: part.lower() in SPLITS and file.parts[:depth] in beside
            for depth, part in enumerate(file.parent.parts)
        }
        splits = [SPLITS[part.lower()] for part, is_split in folders.items() if is_split]
        splits += _splits(file.stem) if beside else _splits(file.stem, careful=True)
        agent = next((part for part, is_split in folders.items() if not is_split and part != "data"), None)
        meanings[file] = splits[0] if splits else "train", agent
    return meanings


def _splits(name: str, careful: bool = False) -> list[Split]:
    """Those that the words of a name spell. Where `careful`, only the first and the last count, and not dev or eval."""
    words = [word.removesuffix("set") for word in re.findall("[a-z]+", name.lower()) if word != "of"]
    if careful:
        words = [word for word in words[:1] + words[-1:] if word not in ("dev", "eval")]
    return [SPLITS[word] for word in words if word in SPLITS]
