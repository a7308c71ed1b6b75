"""The command line's grammar, made from the option classes."""

import argparse
from annotationlib import get_annotations
from typing import Any, Literal, NoReturn, get_args, get_origin

from drillyard.errors import InputError, unknown
from drillyard.options import (
    ChatOptions,
    CheckOptions,
    EpisodesOptions,
    EvalOptions,
    ExportOptions,
    Options,
    PlayOptions,
    PushOptions,
    ServeOptions,
    SftOptions,
    Strict,
    TrainOptions,
)
from drillyard.runs import config

SUBJECTS = {
    "ENV": "devops, detective, code, file.py:Class, package.module:Class, a server's URL or a file of prompts",
    "DATA": "a JSON Lines, JSON, CSV, TSV or Parquet file, a folder of them, or a Hub data set",
    "RUN": "a run folder",
}
JSON = "print the result as one JSON object"
STORE = "the episode store again, where its URL holds a password"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Joined(argparse.Action):
    """A list with commas, whose flag may also be repeated."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest, ""), values])))


def parse(argv: list[str] | None) -> dict[str, Any]:
    """`command`, and those of its arguments that were given."""
    parser = _Parser(
        prog="drillyard", description="Train a small language model to act, and see proof that it learned."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, subject: str, kind: type[Strict] | None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, usage=f"%(prog)s {subject} [options]")
        optional = None if subject == "RUN" else "?"  # the config file may name it
        sub.add_argument(subject.lower(), nargs=optional, default=None, metavar=subject, help=SUBJECTS[subject])
        sub.add_argument("--json", action="store_true", help=JSON)
        if not kind or issubclass(kind, Options):
            text = "a keyword for the environment's constructor: a TOML value, else text"
            sub.add_argument("-e", dest="env_options", action="append", type=_keyword, metavar="KEY=VALUE", help=text)
        if kind:
            sub.add_argument("--config", metavar="FILE", help="a TOML file of options; a flag beats it")
            _add_options(sub, kind)
        return sub

    command("train", "train a model on an environment, and test it before and after", "ENV", TrainOptions)
    command("sft", "fine-tune a model on conversations, with a token for each agent", "DATA", SftOptions)
    resume = command("resume", "continue a run from its last checkpoint, or an evaluation", "RUN", None)
    resume.add_argument("--steps", metavar="N", help="steps in all, counting those already taken but no warm start")
    resume.add_argument("--store", metavar="URL", help=STORE)
    command("eval", "measure a policy on held-out tasks", "ENV", EvalOptions)
    command("play", "show one episode; with no policy, you play", "ENV", PlayOptions)
    command("check", "see whether an environment is sound and hard to cheat", "ENV", CheckOptions)
    report = commands.add_parser("report", help=(text := "write one page about one run or several"), description=text)
    report.add_argument("runs", nargs="+", metavar="RUN", help=SUBJECTS["RUN"])
    report.add_argument("--out", metavar="FILE", help="report.html by default, in a lone run's folder or else here")
    report.add_argument("--store", metavar="URL", help=STORE)
    report.add_argument("--json", action="store_true", help=JSON)
    command("episodes", "filter a run's episodes, print them, or export them for sft", "RUN", EpisodesOptions)
    command("serve", "let other programs play an environment over the network", "ENV", ServeOptions)
    command("export", "write a run's model for transformers, llama.cpp or Ollama", "RUN", ExportOptions)
    push = command("push", "upload a run's model to the Hugging Face Hub, in private", "RUN", PushOptions)
    push.add_argument("repo", metavar="REPO", help="the repository, as owner/name")
    push.usage = "%(prog)s RUN REPO [options]"
    command("chat", "talk to a trained model", "RUN", ChatOptions)

    arguments, extra = parser.parse_known_args(argv)
    if extra:
        flags = commands.choices[arguments.command]._option_string_actions
        if extra[0].startswith("-"):
            raise unknown("option", extra[0].partition("=")[0], flags)
        parser.error(f"unexpected argument '{extra[0]}'")
    values = vars(arguments)
    return values | ({"env_options": dict(values["env_options"])} if "env_options" in values else {})


def _add_options(parser: argparse.ArgumentParser, kind: type[Strict]) -> None:
    """Values stay text here: the option class converts and checks them. A command's own options come first."""
    names = [name for base in kind.__mro__ for name in get_annotations(base)]
    for name in [name for name in dict.fromkeys(names) if name in kind.model_fields and name != "env_options"]:
        field, flag = kind.model_fields[name], f"--{name.replace('_', '-')}"
        if field.annotation is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=field.description)
            continue
        members = get_args(field.annotation) or (field.annotation,)
        literal = next((each for each in (field.annotation, *members) if get_origin(each) is Literal), None)
        shape = "|".join(get_args(literal)) if literal else {int: "N", float: "X"}.get(members[0], name.upper())
        default = "" if field.default in (None, {}, []) else f" (default: {str(field.default).strip('[]')})"
        action = _Joined if field.default in ([], {}) or name == "lora_targets" else "store"
        parser.add_argument(flag, action=action, metavar=shape, help=f"{field.description}{default}")


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not '{text}'")
    try:
        # The brackets keep a `#` from starting a comment.
        (parsed,) = config.loads(f"value = [{value}]", f"-e {key}")["value"]
    except ValueError:
        return key, value
    return key, value if value.rstrip().endswith(",") else parsed
