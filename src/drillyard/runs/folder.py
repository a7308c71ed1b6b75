"""The run folder."""

import json
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from sqlalchemy import URL

from drillyard import team
from drillyard.errors import InputError
from drillyard.records import is_served
from drillyard.runs import config
from drillyard.runs.files import DRAFT, write_text
from drillyard.runs.store import Store

FORMAT = 1
TAUGHT = "trained_rows.txt"
MEMORY = "memory.json"
LOCK = ".lock"
UNBORN = ".starting"  # without run.json, it marks a folder whose run was killed before it began
UNDER_WAY = ContextVar[str | None]("under_way", default=None)  # the id of the run that is being written
log = logging.getLogger("drillyard")


class Run:
    """An existing run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            about = json.loads((path / "run.json").read_bytes())
            format, self.id, self.verb = about["format"], about["id"], about["verb"]
            self.about: Mapping[str, Any] = about
        except FileNotFoundError, NotADirectoryError, ValueError, KeyError:
            raise InputError(f"{path} is not a run folder: it has no readable run.json.") from None
        if format > FORMAT:
            raise InputError(f"{path} has format {format}, and this release reads up to {FORMAT}. Upgrade drillyard.")
        self.checkpoints = path / "checkpoints"
        self._metrics = path / "metrics.jsonl"

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> Self:
        """As the user wrote it."""
        return cls(Path(os.path.expanduser(name)))

    @classmethod
    def create(cls, path: Path, verb: str, options: Mapping[str, Any], more: Mapping[str, Any] | None = None) -> Self:
        """`more` goes into run.json."""
        require_free(path)
        path.mkdir(parents=True, exist_ok=True)
        about = {"format": FORMAT, "verb": verb, "id": uuid.uuid4().hex, "release": version("drillyard")}
        with _locked(path):  # of two that start at once, one wins
            require_free(path)
            (path / UNBORN).touch()
            write_text(path / "config.toml", config.dumps(options))
            write_text(path / "run.json", json.dumps(about | dict(more or {})) + "\n")
            (path / UNBORN).unlink()
        return cls(path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other writers out, and keep the log, with the traceback of whatever ends the work."""
        if not team.leads():
            yield
            return
        lock = _locked(self.path)
        handler = logging.FileHandler(self.path / "run.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]  # the run's own writes report a full disk
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            with lock, UNDER_WAY.set(self.id):
                yield
        except BaseException:
            log.info("The run stopped.", exc_info=True)
            raise
        finally:
            log.setLevel(level)
            log.removeHandler(handler)
            handler.close()

    def config(self) -> dict[str, Any]:
        return config.read(self.path / "config.toml")

    def save_config(self, options: Mapping[str, Any]) -> None:
        write_text(self.path / "config.toml", config.dumps(options))

    def store(self, url: str | None = None, create: bool = True) -> Store:
        return Store(url or URL.create("sqlite", database=str(self.path.resolve() / "episodes.db")), self.id, create)

    def stored(self, url: str | None = None) -> Store | None:
        """The episodes, to read. None where there are none, or where their URL was not saved and is not given."""
        url = url or self.config().get("store")
        if not (url or (self.path / "episodes.db").is_file()) or url == config.WITHHELD:
            return None
        return self.store(url, create=False)

    def metrics(self, steps: int | None = None) -> list[dict[str, Any]]:
        """Of the first so many steps, or all. Without a line that a kill has cut short, or that is being written."""
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        try:
            return list(map(json.loads, lines[:steps]))
        except ValueError:
            raise InputError(f"{self._metrics} is damaged: a line is not JSON. Restore it.") from None

    def report(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(file.read_bytes())) if (file := self.path / "report.json").is_file() else None
        except ValueError, TypeError:
            raise InputError(f"{file} is damaged. Write it again with `drillyard resume {self.path}`.") from None

    def taught(self) -> set[str]:
        """The keys of the rows that it, or a run that it began from, was given to train on."""
        return set(file.read_text().split()) if (file := self.path / TAUGHT).is_file() else set()

    def save_taught(self, own: Iterable[str], model: str) -> None:
        """The keys of its `own` rows, and of those that the model it begins from was taught."""
        if keys := {*own, *taught_to(model)}:
            write_text(self.path / TAUGHT, "".join(f"{key}\n" for key in sorted(keys)))

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def sync_metrics(self) -> None:
        """So that a power cut leaves no checkpoint without its lines."""
        with self._metrics.open("a") as file:
            os.fsync(file.fileno())

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Forget the steps after `step`, and return the rest."""
        lines = self.metrics(step)
        write_text(self._metrics, "".join(f"{json.dumps(line)}\n" for line in lines))
        return lines

    def save_report(self, report: Mapping[str, Any]) -> None:
        write_text(self.path / "report.json", json.dumps(report, indent=2) + "\n")


def _locked(path: Path) -> AbstractContextManager[object]:
    """It waits a moment, for a process that only finds out that the folder is taken."""
    try:
        return FileLock(path / LOCK, timeout=0.5).acquire()
    except Timeout:
        raise InputError(f"{path} is still running in another process. Stop that one first.") from None


def run_behind(model: str) -> Run | None:
    """The run that a model's name is, or whose weights it names."""
    path = Path(os.path.expanduser(model))
    folders = [path, path.parent] if path.name in ("adapter", "model") else [path]
    return next((Run(folder) for folder in folders if (folder / "run.json").is_file()), None)


def taught_to(model: str) -> set[str]:
    """The keys of the rows that the run behind a model was given to train on."""
    return run.taught() if (run := run_behind(model)) else set()


def require_free(path: Path) -> None:
    if (path / "run.json").exists():
        how = "resume=True" if Run(path).verb == "fit" else f"`drillyard resume {path}`"
        raise InputError(f"{path} already holds a run. Choose another --out, or continue with {how}.")
    if path.exists() and not (path.is_dir() and _is_empty(path)):
        raise InputError(f"{path} exists and is not an empty folder. Choose another --out.")
    if not (parent := next(folder for folder in path.resolve().parents if folder.exists())).is_dir():
        raise InputError(f"{path} cannot be made, because {parent} is a file. Choose another --out.")


def _is_empty(path: Path) -> bool:
    """Or it holds only what a kill in `Run.create` leaves."""
    names = {file.name.removeprefix(DRAFT) for file in path.iterdir()} - {LOCK}
    return not names or (UNBORN in names and names <= {UNBORN, "config.toml", "run.json"})


def free_place(out: str | None, name: str) -> Path:
    """For a new run: `out`, or else a new folder that is named for the environment or the data."""
    require_free(path := Path(os.path.expanduser(out)) if out else _fresh_path(name))
    return path


def _fresh_path(env: str) -> Path:
    """A new place under runs/, named for the environment and the time."""
    stem = "remote" if "://" in env else (env.rpartition(":")[2] if ":" in env else Path(env).stem).strip("<>").lower()
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not path.exists())


def weights_source(name: str) -> str:
    """The same as `model_source`, for a model whose weights are to be trained."""
    if is_served(source := model_source(name)) or Path(source, MEMORY).is_file():
        raise InputError(f"'{name}' has no weights here to train. It learns by `drillyard train --algorithm memory`.")
    return source


def model_source(name: str) -> str:
    """What to load for a model's name or folder, or for a run folder. A folder's path is made absolute."""
    path = Path(os.path.expanduser(name))
    if name and (path / "model.gguf").is_file() and not (path / "config.json").exists():
        raise InputError(f"{name} is a GGUF export. Serve it with Ollama or llama.cpp, and name it as ollama:NAME.")
    if not (path / "run.json").exists():
        return str(path.resolve()) if name and path.is_dir() else name
    if Run(path).verb == "fit":
        raise InputError(f"{name} was made by fit, and holds no language model.")
    if (path / MEMORY).is_file():
        return str(path.resolve())
    for folder in (path / "adapter", path / "model"):
        if folder.is_dir():
            return str(folder.resolve())
    raise InputError(f"The run {name} has no trained model yet. Finish it with `drillyard resume {name}`.")
