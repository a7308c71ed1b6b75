"""A chat template reduced to the text around each message, and written again for Ollama and llama.cpp.

Neither can run the model's template as training did: Ollama's are in Go, and neither knows the system prompt, the tools
and the agent token that the model was trained with.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drillyard.errors import InputError
from drillyard.model.chat import BREAK, Chat
from drillyard.records import Action, Message, ToolCall

SLOT = re.compile(r"@slot\d@")
JINJA = """
{% set state = namespace(asked=false) %}
{% if messages[0].role != 'system' %}<default0>{% endif %}
{% for message in messages %}
{% if message.role == 'system' %}<system0>{{ message.content }}<system1>
{% elif message.role == 'user' %}<user0>{% if not state.asked %}<first0>{% endif %}{{ message.content }}<user1>
{% set state.asked = true %}
{% elif message.role == 'tool' %}<result0>{{ message.content }}<result1>
{% else %}<assistant0>{{ message.content or '' }}<<{% for call in message.tool_calls or [] %}
<call0>{{ call.function.name }}<call1>{{ call.function.arguments | tojson }}<call2>{% endfor %}>><assistant1>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<cue0>{% endif %}
"""
GO = """
{{ $asked := false }}<<{{ if .Tools }}{{/* Ollama takes tools only where it sees this */}}{{ end }}>>
{{ if .System }}<system0>{{ .System }}<system1>{{ else }}<default0>{{ end }}
{{ range .Messages }}
{{ if eq .Role "user" }}<user0>{{ if not $asked }}<first0>{{ end }}{{ .Content }}<user1>{{ $asked = true }}
{{ else if eq .Role "tool" }}<result0>{{ .Content }}<result1>
{{ else if eq .Role "assistant" }}<assistant0>{{ .Content }}<<{{ if .ToolCalls }}{{ range .ToolCalls }}
<call0>{{ .Function.Name }}<call1>{{ .Function.Arguments }}<call2>{{ end }}{{ end }}>><assistant1>
{{ end }}
{{ end }}
<cue0>{{/* the reply */}}
"""


class Layout(NamedTuple):
    """Each pair is what stands before and after the content."""

    system: tuple[str, str]
    default: str  # the whole head of a conversation that has no system message
    first: str  # after the head, and before the first user's message: the agent's token
    user: tuple[str, str]
    assistant: tuple[str, str]
    result: tuple[str, str]
    call: tuple[str, str, str] | None  # around the name and the arguments
    cue: str


def find_layout(chat: Chat, system: str, tools: Sequence[Message]) -> Layout:
    def around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": f"@slot{number}@"} for number, role in enumerate(roles)]
        return SLOT.split(chat.playing(None).render(messages, tools, prompting=True).replace(BREAK, ""))

    end = chat.decode([chat.terminator])
    pieces, results = (around("system", "user", "assistant", role) for role in ("user", "tool" if tools else "user"))
    if {len(pieces), len(results)} != {5} or not (found := re.match(rf".*?{re.escape(end)}\n?", pieces[3], re.DOTALL)):
        raise InputError("This model's chat template cannot be written for Ollama or llama.cpp. Use --format merged.")
    ending, opener = found[0], pieces[3][found.end() :]
    closer = pieces[2][: pieces[2].index(end) + len(ending) - ending.index(end)] if end in pieces[2] else ""
    cue, head = pieces[4].removeprefix(closer), (pieces[0], pieces[1].removesuffix(opener))
    call = chat.dialect.write(Action(tool_calls=[ToolCall("@slot0@", {"@slot1@": 0})])) if tools else ""
    before, between, after = SLOT.split(call.replace('{"@slot1@": 0}', "@slot1@")) if tools else ("", "", "")
    return Layout(
        head,
        system.join(head) if system else around("user")[0].removesuffix(opener),
        chat.agents[chat.agent] if chat.agent else "",
        (opener, closer),
        (pieces[2].removeprefix(closer), ending),
        (results[3].removeprefix(ending), results[4].removesuffix(cue)) if tools else (opener, closer),
        (before, between, after) if tools else None,
        cue,
    )


def as_jinja(layout: Layout) -> str:
    return _filled(JINJA, layout, _jinja_text)


def as_go(layout: Layout) -> str:
    return _filled(GO, layout, _go_text)


def _filled(template: str, layout: Layout, quote: Callable[[str], str]) -> str:
    """`<user0>` is the first of that pair, and what stands between `<<` and `>>` is only for a model with tools."""
    parts = {
        f"{name}{number}": text
        for name, value in layout._asdict().items()
        for number, text in enumerate([value] if isinstance(value, str) else value or ())
    }
    template = re.sub("<<(.*?)>>", r"\1" if layout.call else "", template.replace("\n", ""))
    return re.sub(r"<(\w+\d)>", lambda name: quote(parts[name[1]]), template)


def jinja_string(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r") + "'"


def _jinja_text(text: str) -> str:
    return f"{{{{ {jinja_string(text)} }}}}" if text else ""


def _go_text(text: str) -> str:
    """Bare where it can be, since Ollama learns how a call begins from the template's bare text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'\{\{|\{\Z|"""|\r', text) else text
