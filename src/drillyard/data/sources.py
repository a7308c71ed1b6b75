"""From a file, a folder or a Hub data set's name to its data files, with the split and the agent of each."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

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
    split: Split = "train"
    agent: str | None = None


def lasting_name(data: str) -> str:
    """A name that finds the same data from any folder."""
    path = Path(os.path.expanduser(data))
    return os.path.abspath(path) if path.exists() else data


def find_sources(data: str, only: str | None, cache: str | None) -> list[Source]:
    """`only` is a pattern for the files' paths within a folder or a data set."""
    path = Path(os.path.expanduser(data))
    if path.is_dir():
        found = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
        names = _data_files(data, (file.relative_to(path).as_posix() for file in found), only)
        return [Source(path / name, str(Path(data, name)), *_meaning(name, names)) for name in names]
    if path.exists():
        return [Source(path, data)]
    if path.suffix.lower() in READERS or not HUB_NAME.fullmatch(data):
        raise InputError(f"{data} does not exist. Give a data file, a folder, or a Hub data set as owner/name.")
    return _from_hub(data, only, cache)


def _from_hub(name: str, only: str | None, cache: str | None) -> list[Source]:
    """The data set's own files are read, so no loader changes their text and none of its code runs."""
    from httpx2 import TransportError
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

    try:
        files = _data_files(name, list_repo_files(name, repo_type="dataset"), only)
        if not only and len(subsets := sorted({"/".join(_folders(file, files)) for file in files})) > 1:
            raise InputError(f"{name} has several parts. Choose one, as in --files '{subsets[-1]}/*'.")
        paths = [hf_hub_download(name, file.as_posix(), repo_type="dataset", cache_dir=cache) for file in files]
    except (HfHubHTTPError, HFValidationError) as error:
        raise InputError(f"{name} is no file or folder, nor a data set that you can see on the Hub.") from error
    except (TransportError, OfflineModeIsEnabled) as error:
        raise DrillyardError(f"{name} is no file or folder, and the Hub cannot be reached. {summary(error)}") from error
    pairs = zip(paths, files, strict=True)
    return [Source(Path(path), f"{name}/{file}", _meaning(file, files)[0]) for path, file in pairs]


def _data_files(data: str, names: Iterable[str], only: str | None) -> list[PurePosixPath]:
    files = [
        file
        for file in map(PurePosixPath, sorted(names))
        if file.suffix.lower() in READERS
        and file.name not in NOT_DATA
        and not any(part.startswith((".", "__")) for part in file.parts)
        and fnmatch(str(file), only or "*")
    ]
    if not files:
        raise InputError(f"{data} has no file {f'like {only} ' if only else ''}that ends in {', '.join(READERS)}.")
    return files


def _meaning(file: PurePosixPath, files: list[PurePosixPath]) -> tuple[Split, str | None]:
    """A folder beside one called train is a split. Another subfolder is an agent, even one called dev or test."""
    folders = _folders(file, files)
    splits = [SPLITS[part.lower()] for part in file.parent.parts if part not in (*folders, "data")]
    words = [word for word in re.findall("[a-z]+", file.stem.lower()) if word != "of"]
    splits += [SPLITS[word] for word in words[:1] + words[-1:] if word in SPLITS]
    if splits and not any("train" in str(other).lower() for other in files) and file.stem.lower() in ("dev", "eval"):
        splits = []
    return splits[0] if splits else "train", folders[0] if folders else None


def _folders(file: PurePosixPath, files: list[PurePosixPath]) -> list[str]:
    """The folders on the way to the file that are not splits."""

    def is_split(depth: int) -> bool:
        names = (other.parts[depth].lower() for other in files if len(other.parts) > depth + 1)
        return file.parts[depth].lower() in SPLITS and any(SPLITS.get(name) == "train" for name in names)

    return [part for depth, part in enumerate(file.parent.parts) if part != "data" and not is_split(depth)]
