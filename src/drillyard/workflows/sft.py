"""`drillyard sft`: one adapter that plays every agent of a data set."""

import hashlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from drillyard import team
from drillyard.data.conversations import Corpus, read_corpus
from drillyard.data.sources import find_sources, lasting_name
from drillyard.errors import InputError
from drillyard.options import SftOptions
from drillyard.runs.folder import Run, free_place, weights_source
from drillyard.runs.manner import Manner
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.push import require_login
from drillyard.workflows.settings import build, check_step, layers_of, shared_options
lazy from drillyard.workflows.tuner import Tuner


@team.joined()
def sft(data: str | os.PathLike[str] | None = None, **given: Any) -> Figures:
    """Fine-tune a model on conversations, and return the run's report. The keywords are the flags of `sft`."""
    data, options = _prepare(data, given)
    out = None if options.dry_run else team.led(partial(free_place, options.out, Path(data).stem))
    if options.push:
        team.led(partial(require_login, options.push))
    corpus = _read(data, options)
    fingerprint = _fingerprint(corpus)
    team.require_same("data or options", (fingerprint, shared_options(options)))

    tuner = Tuner(corpus, options)
    if not out:
        return tuner.preview()
    tuner.load()
    run = team.led(
        partial(Run.create, out, "sft", {"data": lasting_name(data)} | tuner.settings(), {"data": fingerprint})
    )
    with run.writing():
        return tuner.train(run)


def resume_sft(run: Run, steps: int | None) -> Figures:
    data, options = _prepare(None, {"config": run.path / "config.toml", "steps": steps})
    corpus = _read(data, options)
    if _fingerprint(corpus) != run.about["data"]:
        raise InputError(f"{data} has changed since the run began. Restore it, or start a new run with --model RUN.")

    tuner = Tuner(corpus, options)
    tuner.load()
    return tuner.train(run, {"data": data} | tuner.settings())


def _prepare(data: str | os.PathLike[str] | None, given: dict[str, Any]) -> tuple[str, SftOptions]:
    file, given = layers_of(given)
    named = file.pop("data", None)
    if not isinstance(data := data or named, str | os.PathLike):
        raise InputError("Name the data: a file, a folder, or a data set on the Hub.")
    options = build(SftOptions, [file, given])
    check_step(options, validates=options.eval_every > 0)
    model = weights_source(options.model)
    return os.fspath(data), options.model_copy(
        update={"model": model, "thinking": options.thinking or Manner.read(Path(model)).thinking}
    )


def _read(data: str, options: SftOptions) -> Corpus:
    cache = options.cache_dir and os.path.expanduser(options.cache_dir)
    return read_corpus(find_sources(data, options.files, cache), options.columns, options.agent)


def _fingerprint(corpus: Corpus) -> str:
    digest = hashlib.sha256()
    for row in corpus.rows:
        digest.update(json.dumps([row.split, row.agent, row.messages, row.text]).encode())
    return digest.hexdigest()
