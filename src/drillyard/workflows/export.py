"""`drillyard export`: a run's model, for other programs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.options import ExportOptions, ModelOptions
from drillyard.records import Action, Episode, ToolCall
from drillyard.runs.files import replacing
from drillyard.runs.folder import MEMORY, Run, model_source, require_free
from drillyard.runs.manner import MANNER, Manner
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.settings import settle
lazy from drillyard.model.exporting import Exporter
lazy from drillyard.model.loading import choose_agent, load_chat
lazy from drillyard.workflows.cards import write_card

QUESTIONS = ["Hello", "What should I do next?", "Error 404: the file 'café.txt' is missing.\nHelp!"]


def export(run: str | os.PathLike[str], **given: Any) -> Figures:
    """Write the model to the folder `out`, and return what was written. The keywords are the flags of `export`."""
    options, folder = settle(ExportOptions, given), finished_run(run)
    if not options.out:
        raise InputError("Name a new folder for the export, with --out.")
    require_free(out := Path(os.path.abspath(os.path.expanduser(options.out))))
    if out == Path.cwd():
        raise InputError(
            "An export takes the place of its folder, which cannot be the current one. Choose another --out."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as draft:
        draft.mkdir()
        gap = write_export(folder, draft, options)
    files = {name: file.stat().st_size for name, file in files_in(out).items()}
    return {"out": options.out, "format": options.format, "files": files, "difference": gap}


def files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def finished_run(name: str | os.PathLike[str]) -> Run:
    run = Run.named(name)
    if run.verb not in ("train", "sft") or (run.path / MEMORY).exists():
        raise InputError(f"{name} trained no language model's weights, so there is nothing to take from it.")
    if not run.report():
        raise InputError(f"The run {name} is not finished. Finish it with `drillyard resume {name}`.")
    return run


def write_export(run: Run, folder: Path, options: ExportOptions, repo: str | None = None) -> float:
    """Returns how far its logits are from the run's."""
    manner = Manner.read(source := Path(model_source(str(run.path))))
    if run.verb == "train" and not (source / MANNER).exists():  # a run of release 0.1.0
        if not (store := run.stored()):
            raise InputError(
                f"The system prompt of {run.path} is in its store. Fetch it with `drillyard resume --store`."
            )
        manner = Manner.of(run, store)
    chat = load_chat(
        str(source),
        ModelOptions(**options.model_dump(include=set(ModelOptions.model_fields)), thinking=manner.thinking),
        4096,
    )
    chat = choose_agent(chat, options.agent) if options.agent or len(chat.agents) == 1 else chat
    gap = Exporter(source, chat, manner.system, manner.tools, options).write(folder, _samples(manner))
    manner.write(folder)
    write_card(folder, run, run.report() or {}, options.format, repo)
    return gap


def _samples(manner: Manner) -> list[Episode]:
    """Conversations in the manner of training, with every kind of message."""
    asked = [{"role": "user", "content": question} for question in QUESTIONS]
    chats = [*([message] for message in asked), [asked[0], Action("Hi.").message(), asked[1]]]
    for tool in manner.tools[:1]:
        call = Action(tool_calls=[ToolCall(tool["function"]["name"], {"a": "b"})]).message()
        chats.append([asked[1], call, {"role": "tool", "content": "Done."}])
    return [replace(Episode.of(chat, manner.tools), system=manner.system) for chat in chats]
