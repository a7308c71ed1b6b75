"""How a model's template shows tools, and how the model writes its reasoning and its tool calls."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import parse_response

from drillyard.errors import InputError
from drillyard.records import Action, Message, Reply, ToolCall, tool_schema

log = logging.getLogger(__name__)

HELLO: Message = {"role": "user", "content": "Hello"}
CALL = ToolCall("probe_call", {"word": "probe"})
CALLING = Action(tool_calls=[CALL]).message()
RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": CALLING["tool_calls"][0]["id"], "name": CALL.name}
WORD = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": ["word"]}
TOOL = tool_schema({"name": "probe_tool", "description": "Any.", "parameters": WORD})
LIST_MARK = "<|tool_call|>"  # Granite 3 is told to write a list after it, and its template leaves that to the content
PLAIN_TOOLS = 'To use a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. The tools are:'
# For models that come with no response template. Each is tried on a call that the model's own chat template wrote.
CALL_FIELDS: list[dict[str, Any]] = [
    {"open": "<tool_call>", "close": "</tool_call>", "repeats": True},
    {"open_pattern": r"<\|tool_call\|>|\[TOOL_CALLS\]"},
    {"open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name")'},
]


class Dialect:
    """`thinking` is on, off, or None for whatever the template does by itself."""

    def __init__(self, tokenizer: Any, config: Any = None, thinking: str | None = None) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        self._known = get_response_template(tokenizer, config) if config else tokenizer.response_template
        self.switch = dict.fromkeys(("enable_thinking", "thinking"), thinking == "on") if thinking else {}
        fields = (self._known or {}).get("fields", {})
        field = fields.get("reasoning_content") or fields.get("thinking") or {}
        literal = all(isinstance(field.get(key), str) for key in ("open", "close"))
        self.marks: tuple[str, str] = (field["open"], field["close"]) if literal else ("<think>", "</think>")
        self._reasons = any(mark.strip() in self._source for mark in self.marks)
        if thinking == "on" and not self._reasons:
            raise InputError("This model's chat template has no place for reasoning. Leave out --thinking on.")
        cue = self._apply([HELLO], (), True).rstrip() if self._reasons else ""
        opened, closed = (cue.endswith(mark.strip()) for mark in self.marks)
        self.reasons_first = opened and thinking != "off"  # the prompt opens the reasoning
        self.may_reason = self._reasons and not (opened or closed) and thinking != "off"  # the reply may open it
        self.asked_to_reason = thinking == "on"
        self._closing = f"{self.marks[1]}\n\n" if opened and thinking == "off" else ""  # a template with no switch

    def render(self, messages: Sequence[Message], tools: Sequence[Message], prompting: bool) -> str:
        """Whatever the template would leave out of a conversation with tools is written into the messages."""
        if tools or any("tool_calls" in message for message in messages):
            messages = self._legible(messages)
        listed = ""
        if tools and not self._shows_tools:
            listed = "\n".join([PLAIN_TOOLS, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            messages, tools = [{"role": "system", "content": "\n\n".join([*own, listed])}, *messages[len(own) :]], ()
        if (
            (tools or listed)
            and not self._keeps_system
            and [each["role"] for each in messages[:2]] == ["system", "user"]
        ):
            messages = [messages[1] | {"content": "\n\n".join(each["content"] for each in messages[:2])}, *messages[2:]]
        return self._apply(messages, tools, prompting) + self._closing * prompting

    def read(self, reply: Reply, tools: Sequence[Message]) -> Reply:
        """With its reasoning and its calls parted from the rest."""
        (opener, closer), reasoning, rest = self.marks, "", reply.text
        if reasoned := self.reasons_first or (self._reasons and rest.lstrip().startswith(opener)):
            reasoning, _, rest = (part.strip() for part in rest.lstrip().removeprefix(opener).partition(closer))
        action, flaw = Action(rest, reply.truncated, reasoning=reasoning), ""
        try:
            if tools and (parsed := _parse(rest, self._parser, tools)).tool_calls:
                action = Action(parsed, reply.truncated, reasoning=reasoning, tool_calls=parsed.tool_calls)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            flaw = str(error.__cause__ or error).partition("\n")[0][:200]
        return replace(reply, parsed=action if reasoned or action.tool_calls else None, flaw=flaw)

    def write(self, action: Action) -> str:
        """What the model would have to write after its prompt. Reasoning is left out where it has no place."""
        text = self._with_calls(action) if action.tool_calls else str(action)
        if self.reasons_first or (self.may_reason and action.reasoning):
            if not text.lstrip().startswith(self.marks[0]):
                opener = "" if self.reasons_first else f"{self.marks[0].strip()}\n"
                return f"{opener}{action.reasoning}\n{self.marks[1]}\n\n{text}"
            return text.lstrip().removeprefix(self.marks[0]).lstrip()  # the data has it in the content
        return text

    @cached_property
    def call_opener(self) -> str:
        """Text that begins as every tool call does."""
        return self._with_calls(Action(tool_calls=[CALL])).lstrip()

    @cached_property
    def _parser(self) -> dict[str, Any]:
        text = {"content": "text", "repeats": True, "join": ""}
        usual = [
            {"start_anchor_pattern": r"\A", "fields": {"tool_calls": field | {"content": "json"}, "content": text}}
            for field in CALL_FIELDS
        ]
        known = self._known and self._known | {"fields": dict(self._known["fields"])}
        if known and "content" in known["fields"]:  # or text before a second call would replace that before the first
            known["fields"]["content"] = known["fields"]["content"] | {"repeats": True, "join": ""}
        for template in filter(None, [known, *usual]):
            with suppress(ValueError):
                if _parse(self.call_opener, template, ()).tool_calls == (CALL,):
                    return dict(template)
        raise InputError("No parser is known for this model's tool calls. Give its tokenizer a response_template.")

    def _with_calls(self, action: Action) -> str:
        if not self._writes_calls:
            calls = [json.dumps(call._asdict(), ensure_ascii=False) for call in action.tool_calls]
            if LIST_MARK in self._source:
                return f"{action}{LIST_MARK}[{', '.join(calls)}]"
            return action + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        plain, own = (
            self._apply([HELLO, said.message()], [TOOL], False)
            for said in (Action("Farewell"), Action(action, tool_calls=action.tool_calls))
        )
        head, _, tail = plain.rpartition("Farewell")
        if not own.startswith(head := head if own.startswith(head) else head.rstrip(" ")):
            raise InputError("This model's chat template writes tool calls in a way that is not supported.")
        return own[len(head) :].removesuffix(tail)

    def preamble(self) -> str:
        """Jinja that does for tools what `render` does, to stand before the template."""
        marks = ("<tool_call>", "</tool_call><tool_call>", "</tool_call>")
        plainly = {
            "calls": not self._writes_calls and ((f"{LIST_MARK}[", ", ", "]") if LIST_MARK in self._source else marks),
            "results": not self._reads_results,
            "tools": not self._shows_tools and PLAIN_TOOLS,
        }
        rules = Path(__file__).with_name("tools.jinja").read_text().strip()
        return f"{{% set plainly = {json.dumps(plainly)} %}}{rules}"

    def _legible(self, messages: Sequence[Message]) -> list[Message]:
        legible: list[Message] = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result and not self._reads_results:  # in one message, since many templates want roles to alternate
                results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
                legible.append({"role": "user", "content": "\n".join(results)})
            else:
                legible += map(self._with_calls_in_content, run)
        return legible

    def _with_calls_in_content(self, message: Message) -> Message:
        if "tool_calls" not in message or self._writes_calls:
            return message
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": self._with_calls(Action.of(message))}

    @cached_property
    def _shows_tools(self) -> bool:
        if not (shows := self._shows("probe_tool", [HELLO])):
            log.warning("This model's chat template has no place for tools, so they are listed in the system prompt.")
        return shows

    @cached_property
    def _writes_calls(self) -> bool:
        return self._shows(CALL.name, [HELLO, CALLING])

    @cached_property
    def _reads_results(self) -> bool:
        """It must also open the reasoning after one, if it does after a user's message."""
        text = self._try([HELLO, self._with_calls_in_content(CALLING), RESULT], prompting=True)
        opens = text.rstrip().endswith(self.marks[0].strip())
        return RESULT["content"] in text and (opens or not (self.reasons_first or self._closing))

    @cached_property
    def _keeps_system(self) -> bool:
        return self._shows(
            "probe_system", self._legible([{"role": "system", "content": "probe_system"}, HELLO, CALLING, RESULT])
        )

    def _shows(self, word: str, messages: Sequence[Message]) -> bool:
        return word in self._try(messages, prompting=False)

    def _try(self, messages: Sequence[Message], prompting: bool) -> str:
        try:
            return self._apply(messages, [TOOL], prompting)
        except InputError:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Message], prompting: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, list(tools) or None, tokenize=False, add_generation_prompt=prompting, **self.switch
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error
        return text


def _parse(text: str, template: dict[str, Any], tools: Sequence[Any]) -> Action:
    message = parse_response(text, template, prefix="", tools=list(tools))
    calls = message.get("tool_calls") or []
    return Action.of(message | {"tool_calls": calls if isinstance(calls, list) else [calls]})
