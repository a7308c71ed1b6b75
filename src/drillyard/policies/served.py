"""A model behind a server. A fault there stops the work, and a run resumes with the replies so far."""

import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any

from drillyard.errors import DrillyardError, InputError, TooLong, Unavailable
from drillyard.options import ReplyOptions
from drillyard.policies.base import Policy, View
from drillyard.policies.replies import ReplyCache
from drillyard.policies.services import Said, find_service
from drillyard.records import Action, Prompt, Reply, Sampling
from drillyard.runs.folder import UNDER_WAY
from drillyard.web import Refused

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0  # seconds before a retry
TOO_LONG = re.compile(r"(?i)context.(length|size|window)|prompt (is )?too long")


class Served:
    def __init__(self, name: str, options: ReplyOptions) -> None:
        self._name, self._options, self._service = name, options, find_service(name, options)
        self._weights = self._patiently(self._identify)
        self._cache = ReplyCache(options.cache_dir) if options.reply_cache else None

    def policy(self, sampling: Sampling, pattern: bool = True) -> Policy:
        """No action pattern reaches a server."""

        def policy(views: Sequence[View]) -> list[Reply]:
            seeds = [view.rng.randrange(2**31) if sampling.temperature else 0 for view in views]
            scope = self._weights or UNDER_WAY.get()  # behind a mere name, the next run may meet other weights
            with ThreadPool(self._options.concurrency) as pool:
                return list(pool.imap(lambda job: self._reply(*job, sampling, scope), zip(views, seeds, strict=True)))

        return policy

    def _reply(self, view: View, seed: int, sampling: Sampling, scope: object) -> Reply:
        """The server says whether a prompt fits. Old turns go whole until it does."""
        episode = view.episode
        for dropped in range(episode.dropped, max(len(episode.turns), 1)):
            request = self._service.request(episode.messages(dropped), episode.tools, sampling, seed)
            if said := self._answer(request, scope):
                return replace(_as_reply(*said), prompt=Prompt("", (), dropped) if dropped else None)
        raise TooLong(
            f"The system prompt, the task and the latest turn do not fit the context of {self._name}. "
            "Shorten them, or raise the context: --context for Ollama, and otherwise the server's own setting."
        )

    def _answer(self, request: dict[str, Any], scope: object) -> Said | None:
        """A reply is used again within its `scope`."""
        cache, key = self._cache if scope else None, [[self._service.site.url, scope], request]
        said: Said | None = cache.get(key) if cache else None
        if not said and (said := self._patiently(partial(self._complete, request))) and cache:
            cache.add(key, said)
        return said

    def _identify(self) -> object:
        try:
            return self._service.identify()
        except LookupError, TypeError, AttributeError:
            raise Unavailable(f"{self._service.site.url} sent something that is not a list of models") from None

    def _complete(self, request: dict[str, Any]) -> Said | None:
        site = self._service.site
        try:
            answer = site.ask(self._service.path, request)
        except Refused as refusal:
            if TOO_LONG.search(refusal.text):
                return None
            raise
        try:
            return self._service.read(answer)
        except LookupError, TypeError, ValueError, AttributeError:
            said = site.scrubbed(json.dumps(answer).encode())[:200]
            raise Unavailable(f"{site.url} sent something that is not a reply: {said}") from None

    def _patiently[T](self, job: Callable[[], T]) -> T:
        for attempt in count():
            try:
                return job()
            except Unavailable as fault:
                status, pause = (fault.status, fault.pause) if isinstance(fault, Refused) else (500, 0.0)
                if status in (401, 403):  # its text may hold part of the key
                    raise InputError(
                        f"The server of {self._name} wants a valid key ({status}). Set DRILLYARD_API_KEY, or for the "
                        "maker's own host OPENAI_API_KEY or OLLAMA_API_KEY."
                    ) from None
                if status < 500 and status not in (408, 429):
                    raise InputError(f"{fault}. {self._service.advice * (status == 404)}".rstrip()) from None
                if attempt == self._options.retries:
                    raise DrillyardError(
                        f"{fault}. Gave up after {attempt} retries: check the server, or raise --request-timeout."
                    ) from None
                time.sleep(min(max(FIRST_PAUSE * 2**attempt, pause), LONGEST_PAUSE))
        raise AssertionError


def _as_reply(text: str, truncated: bool, parts: dict[str, Any] | None = None) -> Reply:
    try:
        return Reply.of(Action.of({"content": text} | (parts or {}), truncated))
    except (ValueError, RecursionError) as error:
        return Reply(text + json.dumps(parts and parts["tool_calls"]), truncated, flaw=str(error))
