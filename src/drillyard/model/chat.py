"""From conversations to token ids. Sampling, imitation and evaluation all render through here."""

import copy
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from tokenizers import Tokenizer

from drillyard.errors import InputError, TooLong
from drillyard.model.dialect import Dialect
from drillyard.records import Action, Draw, Episode, Message, Prompt, Reply, Turn, plain_draw

log = logging.getLogger(__name__)

# A Unicode noncharacter. Put inside a control token's spelling, it stops the match, and the normaliser then drops it.
BREAK = "\ufdd0"
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def ensure_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        log.warning("This model has no chat template, so it gets a plain one: the role, a colon, then the text.")
        tokenizer.chat_template = PLAIN_TEMPLATE


class Chat:
    """A tokenizer and its chat template. `context` limits a prompt and its reply together.

    `agents` are the tokens of the agents by name. That of the one being played opens the first user message.
    """

    def __init__(
        self, tokenizer: Any, context: int, agents: Mapping[str, str] | None = None, dialect: Dialect | None = None
    ) -> None:
        self.dialect = dialect or Dialect(tokenizer)
        self.tokenizer, self.context, self.agents = tokenizer, context, dict(agents or {})
        self.agent: str | None = None
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        # Markers such as <tool_call> steer a model although they are not flagged as special.
        controls = [token for token in spec["added_tokens"] if token["special"] or token["content"][0] in "<["]
        for token in controls:
            token["normalized"] = False
        drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in (drop, spec["normalizer"]) if step]}
        self._encoder = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        self._controls = _starts(token["content"] for token in controls)
        self._specials = _starts(token["content"] for token in controls if token["special"])
        self.terminator = self._find_terminator({token["id"] for token in controls})
        self.stops = frozenset({self.terminator, tokenizer.eos_token_id} - {None})

    def playing(self, agent: str | None) -> Self:
        other = copy.copy(self)
        other.agent = agent
        return other

    def encode(self, text: str) -> tuple[int, ...]:
        """The ids of rendered text. The template supplies any BOS, so none is added."""
        text = text.encode(errors="replace").decode()  # lone surrogates, as in a file name that is not UTF-8
        return tuple(self._encoder.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._encoder.decode(ids, skip_special_tokens=False)
        return text

    def reply(self, prompt: Prompt, draws: Sequence[Draw], tools: Sequence[Message] = ()) -> Reply:
        ended = draws[-1].token in self.stops
        text = self.decode([draw.token for draw in draws[: len(draws) - ended]])
        return self.dialect.read(Reply(text, not ended, prompt, tuple(draws)), tools)

    def prompt(self, episode: Episode, reserve: int, whole: bool = False) -> Prompt:
        """The prompt of the next turn. Unless `whole`, old turns go until `reserve` tokens are left for the reply."""
        last = episode.turns[-1].reply if episode.turns else None
        for dropped in range(
            last.prompt.dropped if last and last.prompt else 0, 1 if whole else max(len(episode.turns), 1)
        ):
            text = self.render(episode.messages(dropped), episode.tools, prompting=True)
            ids = self._continue(last, text)
            if len(ids) + reserve <= self.context:
                return Prompt(text, ids, dropped)
        raise TooLong(
            f"The system prompt, the task and the latest turn take {len(ids)} tokens, and the reply up to {reserve}, "
            f"but the context holds {self.context}. Shorten them, lower --max-new-tokens or raise --context."
        )

    def transcribe(self, episode: Episode) -> Episode:
        """Give the replies of a scripted player their tokens, as if this model had written them."""
        return replace(episode, turns=tuple(self.transcribed(episode)))

    def transcribed(self, episode: Episode, whole: bool = False) -> Iterator[Turn]:
        done = replace(episode, turns=())
        for turn in episode.turns:
            text = self.dialect.write(Action.of(self._escaped(turn.reply.action.message())))
            ids = (*self.encode(text), self.terminator)
            prompt, draws = self.prompt(done, len(ids), whole), tuple(map(plain_draw, ids))
            reply = replace(turn.reply, text=text.replace(BREAK, ""), prompt=prompt, draws=draws)
            done = replace(done, turns=(*done.turns, replace(turn, reply=reply)))
            yield done.turns[-1]

    def document(self, text: str) -> list[tuple[Sequence[int], Sequence[int]]]:
        """Plain text and its end, in pieces that fit the context: ids, and the positions of the targets."""
        bos = [id for id in self._encoder.encode("").ids[:1] if id == self.tokenizer.bos_token_id]
        head = (*bos, *(self.encode(self.agents[self.agent]) if self.agent else ()))
        end = self.terminator if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        body = (*self.encode(self._escape(text, "user")), end)
        overlap = int(not head)  # a token is a target only where another comes before it
        size = max(self.context - len(head) - overlap, 1)
        pieces = [(*head, *body[start - overlap : start + size]) for start in range(overlap, len(body), size)]
        return [(ids, range(len(head) + overlap, len(ids))) for ids in pieces]

    def _continue(self, last: Reply | None, text: str) -> tuple[int, ...]:
        """Keep the very ids that were sampled, unless the template has rewritten what came before."""
        if last and last.prompt:
            for spelled in (self._escape(last.text, "assistant"), last.text):  # a tool call's markers are real
                if text.startswith(before := last.prompt.text + spelled):
                    said = (draw.token for draw in last.draws if draw.token not in self.stops)
                    return (*last.prompt.ids, *said, *self.encode(text[len(before) :]))
        return self.encode(text)

    def _escape(self, content: str, role: str) -> str:
        """Keep spelled-out control tokens as text. Templates read the assistant's own markers, so those stay."""
        return (self._specials if role == "assistant" else self._controls).sub(rf"\g<0>{BREAK}", content)

    def _escaped(self, value: Any, role: str = "tool") -> Any:
        """The same for all the text within a message or a tool's schema."""
        if isinstance(value, dict):
            role = "assistant" if value.get("role") == "assistant" else role
            return {self._escaped(key, role): self._escaped(inner, role) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(inner, role) for inner in value]
        return self._escape(value, role) if isinstance(value, str) else value

    def render(self, messages: Sequence[Message], tools: Sequence[Message], prompting: bool) -> str:
        escaped = self._escaped(messages)
        if self.agent:
            first = next((message for message in escaped if message["role"] == "user"), escaped[0])
            first["content"] = self.agents[self.agent] + first["content"]
        return self.dialect.render(escaped, self._escaped(tools), prompting)

    def _find_terminator(self, controls: set[int]) -> int:
        """The control token that the template puts after the assistant's text."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}]
        after = self.encode(self.render(exchange, (), prompting=False).rpartition("Farewell")[2])
        terminator: int | None = next((token for token in after if token in controls), self.tokenizer.eos_token_id)
        if terminator is None:
            raise InputError("The model's tokenizer has no token that ends a turn. Set its eos_token.")
        return terminator


def _starts(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling."""
    return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings) or "(?!)")
