"""From rows in any of the usual layouts to conversations."""

import ast
import difflib
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from drillyard.data.files import NUMBERS_AS_TEXT, RawRow, column, is_blank, named, read_rows, typed
from drillyard.data.partition import key_of, plain
from drillyard.data.sources import Source
from drillyard.errors import InputError, unknown
from drillyard.records import DEEPEST, Action, Message, Split, is_deeper, tool_schema

CHATS = ("messages", "conversations")
QUESTIONS = ("instruction", "prompt")
ANSWERS = ("response", "output", "completion")
OPTIONAL = ("agent", "system", "input", "context", "tools")
FIELDS = (*CHATS, *QUESTIONS, *ANSWERS, "text", *OPTIONAL)
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
ROLES |= dict.fromkeys(("tool", "observation"), "tool")
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
MOST_AGENTS, LONGEST_NAME = 1000, 100


@dataclass(frozen=True, slots=True)
class Conversation:
    """A chat, or plain `text`. An assistant's message is a target unless its `weight` is 0."""

    place: str
    split: Split
    agent: str | None
    messages: tuple[Message, ...] = ()
    text: str = ""
    tools: tuple[Message, ...] = ()

    def key(self) -> str:
        """The one that `train` gives a row which asks the same."""
        asked = takewhile(lambda message: message["role"] != "assistant", self.messages)
        return key_of(plain(" ".join(each["content"] for each in asked if each["role"] != "system") or self.text))

    def prompts(self) -> list[str]:
        """A digest of all that has been asked, after each user's message. Case and spacing make no difference."""
        digest, digests = hashlib.blake2b(digest_size=12), []
        for text in [message["content"] for message in self.messages if message["role"] == "user"] or [self.text]:
            digest.update(plain(text).encode(errors="replace") + b"\n")
            digests.append(digest.hexdigest())
        return digests


@dataclass
class Corpus:
    rows: list[Conversation] = field(default_factory=list)
    dropped: dict[str, list[tuple[str | None, str]]] = field(default_factory=dict)  # by reason: agent and place
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's split and rows; None if it was not read
    ignored: dict[str, None] = field(default_factory=dict)  # columns

    def drop(self, reason: str, agent: str | None, place: str) -> None:
        self.dropped.setdefault(reason, []).append((agent, place))


def read_corpus(sources: Iterable[Source], columns: Mapping[str, str], agent: str | None) -> Corpus:
    """`columns` maps fields to the columns that hold them. `agent` is for rows that name none."""
    columns = {column(name): column(source) for name, source in columns.items()}
    for name in columns.keys() - set(FIELDS):
        raise InputError(f"{unknown('field', name, FIELDS)} Write --columns FIELD=COLUMN.")
    corpus, seen, checked = Corpus(), set[str](), set[tuple[str, ...]]()
    for source in sources:
        file: dict[str, Any] = {"split": source.split, "rows": 0}
        corpus.files[source.label] = file
        if not source.split:
            continue
        for row in read_rows(source.path, source.label, {*FIELDS, *columns.values()}):
            values = {name: value for name, value in row.values.items() if name not in (*columns, *columns.values())}
            values |= {name: row.values[own] for name, own in columns.items() if own in row.values}
            if (names := tuple(row.values)) not in checked:
                _check_columns(row, values, columns)
                checked.add(names)
                seen.update(names)
            file["rows"] += 1
            reader = _Reader(row.place, values, source.path.suffix.lower() in (".csv", ".tsv"))
            _add(corpus, reader, source.split, source.agent or agent)
    for name in sorted(set(columns.values()) - seen - {""}):
        raise unknown("column", name, seen)
    _check_agents(corpus.rows)
    return corpus


def _check_columns(row: RawRow, values: Mapping[str, Any], columns: Mapping[str, str]) -> None:
    names = values.keys()
    if "text" in names and names & set(ANSWERS) and not names & {*CHATS, *QUESTIONS, "input"}:
        raise InputError(
            f"{row.place}: there is an answer, but no prompt. If it is `text`, pass --columns prompt=text."
        )
    if not (names & {*CHATS, "text"} or (names & {*QUESTIONS, "input"} and names & set(ANSWERS))):
        for name in sorted(set(columns.values()) - row.values.keys() - {""}):
            raise InputError(f"{row.place}: {unknown('column', name, row.values)}")
        raise InputError(
            f"{row.place}: the fields {', '.join(row.values)[:200]} hold no conversation. A row needs messages, "
            "conversations, text, or a prompt and a completion. Name yours, as in --columns prompt=Q,completion=A."
        )
    absent = set(OPTIONAL) - names - columns.keys()
    for name in names - set(FIELDS):
        for near in difflib.get_close_matches(name, absent, 1, 0.8):
            raise InputError(
                f"{row.place}: is the column '{name}' meant as '{near}'? "
                f"If so, pass --columns {near}={name}. If not, pass --columns {near}=."
            )


def _add(corpus: Corpus, row: _Reader, split: Split, default: str | None) -> None:
    agent = row.text("agent").strip() or default
    messages = row.messages(agent)
    text = "" if messages else row.text("text")
    tools = row.tools()
    if tools and is_deeper([*tools], DEEPEST):
        raise InputError(f"{row.place}: a tool is nested over {DEEPEST} levels deep. Flatten it.")
    corpus.ignored |= dict.fromkeys(name for name, value in row.unread.items() if not is_blank(value))
    asked = any(message["role"] == "user" and message["content"].strip() for message in messages)
    if not text.strip() and not (asked and any(map(is_target, messages[1:]))):
        corpus.drop("no prompt" if messages and not asked else "no reply", agent, row.place)
    else:
        corpus.rows.append(Conversation(row.place, split, agent, tuple(messages), text, tools))


def is_target(message: Message) -> bool:
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(said)


def as_chat(value: Any, place: str) -> list[Message] | None:
    """The messages in a cell, or None where it holds something else."""
    if isinstance(value, list) or (isinstance(value, str) and MESSAGES.fullmatch(value)):
        return _Reader(place, {"messages": value}, in_table=True).messages(None)
    return None


def _check_agents(rows: Iterable[Conversation]) -> None:
    first: dict[str | None, Conversation] = {}
    for row in rows:
        other = first.setdefault(row.agent and unicodedata.normalize("NFKC", row.agent).casefold().rstrip("."), row)
        if other.agent != row.agent:
            raise InputError(f"{row.place}: is the agent '{row.agent}' the same as '{other.agent}'? Spell it one way.")
        if row.agent and row is other and (len(row.agent) > LONGEST_NAME or not row.agent.isprintable()):
            raise InputError(f"{row.place}: an agent's name is one line of at most {LONGEST_NAME} characters.")
        if len(first) > MOST_AGENTS:
            raise InputError(f"The data has over {MOST_AGENTS} agents. Is `agent` the right column? See --columns.")
    if None in first and len(first) > 1:
        raise InputError(f"{first[None].place}: this row names no agent, but others do. Name one, or pass --agent.")


class _Reader:
    """Takes the fields of one row, so that those left `unread` can be reported."""

    def __init__(self, place: str, values: dict[str, Any], in_table: bool) -> None:
        self.place, self.unread, self._in_table = place, values, in_table

    def text(self, name: str) -> str:
        return self._text(self.unread.pop(name, None), name)

    def messages(self, agent: str | None) -> list[Message]:
        """Empty for a row of plain text."""
        if chat := self._one_of(CHATS):
            messages = self._chat(self.unread.pop(chat), chat, agent)
        elif "text" in self.unread and not (
            self._one_of(ANSWERS) or self._one_of(QUESTIONS) or self._one_of(("input",))
        ):
            return []
        else:
            messages = self._exchange(agent)
        if messages and messages[0]["role"] != "system" and (system := self.text("system")).strip():
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def tools(self) -> tuple[Message, ...]:
        value = self.unread.pop("tools", None)
        try:
            return () if is_blank(value) else tuple(map(tool_schema, self._structure(value)))
        except ValueError, TypeError:
            raise self._error("tools must be a list of JSON schemas. If it is not, pass --columns tools=") from None

    def _structure(self, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else typed(value)
        except RecursionError:
            raise self._error("this row is nested too deeply") from None

    def _exchange(self, agent: str | None) -> list[Message]:
        question, answer = self._one_of(QUESTIONS) or "", self._one_of(ANSWERS) or ""
        if self._holds_messages(question):
            asked = [turn | {"weight": 0} for turn in self._chat(self.unread.pop(question), question, agent)]
        else:
            parts = [text for name in (question, "input", "context") if (text := self.text(name)).strip()]
            asked = [{"role": "user", "content": "\n\n".join(parts)}] if parts else []
        if self._holds_messages(answer):
            return asked + self._chat(self.unread.pop(answer), answer, agent)
        return asked + ([{"role": "assistant", "content": self.text(answer)}] if answer else [])

    def _holds_messages(self, name: str) -> bool:
        value = self.unread.get(name)
        return isinstance(value, list) or (
            self._in_table and isinstance(value, str) and bool(MESSAGES.fullmatch(value))
        )

    def _one_of(self, names: tuple[str, ...]) -> str | None:
        present = [name for name in names if not is_blank(self.unread.get(name))]
        if any(self.unread[name] != self.unread[present[0]] for name in present[1:]):
            raise self._error(f"it has both {present[0]} and {present[1]}. Leave one out with --columns {present[1]}=")
        return present[0] if present else None

    def _chat(self, value: Any, name: str, agent: str | None) -> list[Message]:
        if isinstance(value, str):
            try:
                # pandas writes a list into a cell as Python spells it.
                value = ast.literal_eval(value) if value.startswith("[{'") else NUMBERS_AS_TEXT.decode(value)
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                raise self._error(f"{name} must be a list of messages, which in a table's cell is JSON") from None
        if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
            raise self._error(f"{name} must be a list of messages, each with a role and content")
        return [self._message(named(message, self.place), number, agent) for number, message in enumerate(value, 1)]

    def _message(self, values: dict[str, Any], number: int, agent: str | None) -> Message:
        role = column(self._text(values.get("role") or values.get("from"), f"the role of message {number}"))
        if role == "function_call":  # ShareGPT's
            role, values = "assistant", {"tool_calls": values.get("value") or values.get("content")}
        if not role or not values.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise self._error(f"message {number} needs a role and content, or from and value")
        if role not in ROLES and role != column(agent or ""):
            raise self._error(f"message {number} has the role '{role[:50]}'. Use system, user, assistant or tool")
        content = values["content"] if values.get("content") is not None else values.get("value")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(self._text(part.get("text"), f"message {number}") for part in content)
        message: Message = {"role": ROLES.get(role, "assistant"), "content": self._text(content, f"message {number}")}
        if message["role"] == "assistant":
            reasoning = self._text(values.get("reasoning_content") or values.get("thinking"), f"message {number}")
            try:
                calls = self._structure(values.get("tool_calls") or values.get("function_call") or [])
                more = {"reasoning_content": reasoning, "tool_calls": calls if isinstance(calls, list) else [calls]}
                message = Action.of(message | more).message()
            except (ValueError, TypeError, RecursionError) as error:
                raise self._error(f"message {number} holds a tool call that cannot be read: {error}") from None
        return message | {"weight": 0} if values.get("weight") in (0, "0", "0.0") else message

    def _text(self, value: Any, what: str) -> str:
        """Parquet has typed columns, which are spelled as JSON or a table would spell them."""
        if isinstance(value, str):
            return str(value)
        if isinstance(value, dict | list | bytes):
            raise self._error(f"{what} must be text, not {type(value).__name__}")
        return "" if is_blank(value) else json.dumps(value) if isinstance(value, bool) else str(value)

    def _error(self, text: str) -> InputError:
        return InputError(f"{self.place}: {text}.")
