"""The `drillyard` command: runs a verb, prints its result, and turns faults into a line and an exit status."""

import io
import json
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Any, TextIO

import drillyard
from drillyard import team
from drillyard.cli.arguments import parse
from drillyard.cli.chat import chat
from drillyard.errors import DrillyardError, InputError
from drillyard.views import findings, tuning, words
from drillyard.views.transcript import printable

READERS = "report", "episodes", "export", "push", "chat"  # often run within a folder that is someone else's


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a finished run must not fail on its last line
    warnings = logging.StreamHandler()
    warnings.setLevel(logging.WARNING)
    logging.getLogger("drillyard").addHandler(warnings)
    try:
        arguments = parse(argv)
        rank, processes = team.launched()
        if processes > 1 and arguments["command"] not in ("train", "sft", "resume"):
            raise InputError("Only train, sft and resume run in several processes. Run this without torchrun.")
        as_json = arguments.pop("json", False)
        if arguments["command"] not in READERS and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for package.module:Class, as `python -m` would find it
        output = sys.stderr if as_json else sys.stdout
        with redirect_stdout(sys.stderr):  # an environment's own prints
            result, lines = _run(arguments.pop("command"), arguments, output)
        for line in [] if rank else [json.dumps(result)] if as_json else map(printable, lines):
            print(line)
        return int(result.get("ok") is False)
    except InputError as error:
        return _fail(error, 2)
    except (DrillyardError, OSError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt as interrupt:
        print(f"\n{str(interrupt) or 'Stopped.'}", file=sys.stderr)
        return 1
    finally:
        logging.getLogger("drillyard").removeHandler(warnings)


def _run(command: str, arguments: dict[str, Any], output: TextIO) -> tuple[dict[str, Any], list[str]]:
    """The result as JSON, and as lines of text."""
    if command == "chat":
        return {"messages": chat(output, **arguments)}, []
    if command == "play":
        episode = drillyard.play(**arguments)
        ending = {"outcome": episode.outcome, "solved": episode.solved, "reward": episode.reward}
        return ending | {"rewards": episode.rewards, "messages": episode.messages()}, []
    if command == "serve":
        drillyard.serve(**arguments)
        return {}, []
    if command == "report":
        written = drillyard.report(*arguments.pop("runs"), **arguments)
        return written, [f"Wrote {written['page']}."]
    report = getattr(drillyard, "evaluate" if command == "eval" else command)(**arguments)
    if command in ("check", "episodes", "export", "push"):
        return report, getattr(findings, command)(report)
    if "kinds" in report:
        return report, findings.evaluation(report)
    lines = (tuning if "data" in report else words).summary(report)
    lines += findings.push(report["pushed"])[-1:] if "pushed" in report else []
    return report, lines + ([f"The run is in {report['run']}."] if "run" in report else [])


def _fail(error: Exception, status: int) -> int:
    print(f"drillyard: {printable(str(error))}", file=sys.stderr)
    return status
