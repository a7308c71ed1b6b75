"""The two chat protocols of served models. Every sampling setting is sent, since servers' defaults are not neutral."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from drillyard.errors import InputError
from drillyard.options import ReplyOptions
from drillyard.records import Message, Sampling
from drillyard.web import Site, checked_url, is_local

OPENAI = "https://api.openai.com/v1"
Tools = Sequence[Message]
Said = tuple[str, bool, Message]  # the text, whether it was cut, and any reasoning and tool calls


class Service(Protocol):
    site: Site
    path: str
    advice: str  # for a model that the server does not know

    def identify(self) -> object:
        """What tells these weights from others that were once served under the same name, or something false."""

    def request(self, messages: list[Message], tools: Tools, sampling: Sampling, seed: int) -> Message: ...

    def read(self, answer: Any) -> Said | None:
        """None where the prompt left no room. Raises on anything but a reply."""


def find_service(name: str, options: ReplyOptions) -> Service:
    kind, _, rest = name.partition(":")
    model, *url = re.split(r"@(?=\w+://)", rest, maxsplit=1)
    if not model or re.search(r"@(localhost|[^/]*:\d+)(/|$)", model):
        raise InputError(f"A served model is {kind}:NAME, or {kind}:NAME@URL with a URL that begins with http.")
    return (Ollama if kind == "ollama" else OpenAi)(model, "".join(url), options)


class Ollama:
    path = "/api/chat"

    def __init__(self, model: str, url: str, options: ReplyOptions) -> None:
        host = os.environ.get("OLLAMA_HOST", "").strip() or "127.0.0.1"
        usual = host if "://" in host else f"http://{host}" + ":11434" * (not re.search(r":\d+$", host))
        self.site = _site(url or usual, usual, "OLLAMA_API_KEY", options)
        self._model, self._options, self.advice = model, options, f"Run `ollama pull {model}`."

    def identify(self) -> object:
        names = (self._model.lower(), f"{self._model.lower()}:latest")
        listed = (self.site.find("/api/tags") or {}).get("models") or []
        here = [model for model in listed if model["name"].lower() in names and not model.get("remote_host")]
        return [model["digest"] for model in here if model.get("digest")]

    def request(self, messages: list[Message], tools: Tools, sampling: Sampling, seed: int) -> Message:
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0, "min_p": 0, "seed": seed}
        settings |= {"repeat_penalty": 1, "num_predict": sampling.max_new_tokens, "num_ctx": self._options.context}
        whole = {"stream": False, "truncate": False, "shift": False}
        names = {"reasoning_content": "thinking", "name": "tool_name"}
        messages = [{names.get(key, key): value for key, value in message.items()} for message in messages]
        more: Message = {"think": self._options.thinking == "on"} if self._options.thinking else {}
        more |= {"tools": tools} if tools else {}
        return {"model": self._model, "messages": messages, "options": settings} | whole | more

    def read(self, answer: Any) -> Said | None:
        if "error" in answer or answer.get("done") is False:
            raise ValueError
        if answer.get("prompt_eval_count", 0) + answer.get("eval_count", 0) >= self._options.context:
            return None
        return _text(answer["message"]["content"]), answer.get("done_reason") == "length", _parts(answer["message"])


class OpenAi:
    path, advice = "/chat/completions", "Check the model's name, and the URL, which often ends in /v1."

    def __init__(self, model: str, url: str, options: ReplyOptions) -> None:
        usual = os.environ.get("OPENAI_BASE_URL") or OPENAI
        url = checked_url(url or usual)
        self.site = _site(url if urlsplit(url).path else f"{url}/v1", usual, "OPENAI_API_KEY", options)
        self._model, self._extended, self._seconds = model, is_local(url), options.request_timeout
        self._thinking = options.thinking

    def identify(self) -> object:
        listed = (self.site.find("/models") or {}).get("data") or []
        owners = {model.get("owned_by") for model in listed}
        self._extended |= bool(owners & {"llamacpp", "vllm"})
        if "llamacpp" not in owners:
            roots = [model.get("root") for model in listed if model.get("id") == self._model]
            folders = [Path(root) for root in roots if root and os.path.isabs(root)]  # which an export may replace
            times = sorted(file.stat().st_mtime_ns for folder in folders for file in folder.glob("*.safetensors"))
            return times and roots + times
        # It answers to any name with whatever it has loaded.
        root = Site(self.site.url.removesuffix("/v1"), self.site.headers.get("Authorization", "")[7:], self._seconds)
        file = Path((root.find("/props") or {}).get("model_path", ""))
        return file.is_file() and ([(model["id"], model.get("meta")) for model in listed], file.stat().st_mtime_ns)

    def request(self, messages: list[Message], tools: Tools, sampling: Sampling, seed: int) -> Message:
        limit = "max_completion_tokens" if self.site.url == OPENAI else "max_tokens"
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, limit: sampling.max_new_tokens}
        settings |= {"top_k": 0, "min_p": 0} if self._extended else {}  # hosted services refuse these
        more: Message = {"tools": tools} if tools else {}
        if self._thinking and self._extended:
            more["chat_template_kwargs"] = dict.fromkeys(("enable_thinking", "thinking"), self._thinking == "on")
        elif self._thinking:
            more["reasoning_effort"] = "medium" if self._thinking == "on" else "none"
        return {"model": self._model, "messages": list(map(self._message, messages)), "seed": seed} | settings | more

    def _message(self, message: Message) -> Message:
        """A call's arguments travel as text."""
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        kept = {key: value for key, value in message.items() if key != "reasoning_content" or self._extended}
        return kept | {"tool_calls": calls} if calls else kept

    def read(self, answer: Any) -> Said | None:
        if answer.get("system_fingerprint") == "fp_ollama":
            raise InputError(f"By this protocol Ollama cuts long prompts without a word. Use ollama:{self._model}.")
        choice = answer["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        nothing = "" if ending in ("length", "content_filter") or _parts(message) else None
        content = (message.get("refusal") or nothing) if message.get("content") is None else message["content"]
        return _text(content), ending == "length", _parts(message)


def _site(url: str, usual: str, variable: str, options: ReplyOptions) -> Site:
    """A maker's key goes to its usual host and to this machine. Any other host gets only a key that is meant for it."""
    trusted = is_local(checked_url(url)) or urlsplit(url)[:2] == urlsplit(usual)[:2]
    own, other = os.environ.get(variable), os.environ.get("DRILLYARD_API_KEY")
    return Site(url, (own or other) if trusted else other, options.request_timeout)


def _parts(message: Message) -> Message:
    reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    parts = {"reasoning_content": _text(reasoning or ""), "tool_calls": list(message.get("tool_calls") or ())}
    return {key: value for key, value in parts.items() if value}


def _text(content: object) -> str:
    if not isinstance(content, str):
        raise TypeError
    return content
