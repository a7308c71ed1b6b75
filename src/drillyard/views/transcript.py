"""Episodes as plain text."""

import json
import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from drillyard.records import Episode, Observation, Turn, as_messages
from drillyard.runs.files import write_text

log = logging.getLogger(__name__)
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a model or an environment cannot steer the terminal."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def transcript(episode: Episode) -> str:
    turns = (_turn(turn, echo=True) for turn in episode.turns)
    return printable("\n".join([_text(episode.opening), *turns, *filter(None, [episode.fault]), ending(episode)]))


class Narrator:
    """Shows an episode on standard error as it is played. `echo` shows the actions too."""

    def __init__(self, echo: bool) -> None:
        self._echo = echo

    def __call__(self, episode: Episode) -> None:
        if episode.outcome == "unavailable":
            return
        lines = [_turn(episode.turns[-1], self._echo)] if episode.turns else [episode.system, _text(episode.opening)]
        if not self._echo and episode.turns and episode.turns[-1].malformed and episode.turns[-1].pattern:
            lines.append(f"An action must match: {episode.turns[-1].pattern}")
        print(printable("\n".join(filter(None, lines))), file=sys.stderr, flush=True)


def _turn(turn: Turn, echo: bool) -> str:
    return f"> {turn.reply.text}\n" * echo + _text(turn.observation)


def _text(observation: Observation) -> str:
    return "\n".join(message["content"] for message in as_messages(observation))


def ending(episode: Episode) -> str:
    return f"[{str(episode.outcome).replace('_', ' ')}, reward {episode.reward:.2f}]"


def write_transcripts(folder: Path, episodes: Mapping[int, Episode | None]) -> None:
    """Each with the last `info` that the environment gave, which may hold what the agent was not shown."""
    for number, episode in episodes.items():
        if not episode:
            log.warning("The run ended before episode %d, so there is no transcript of it.", number)
            continue
        info = next((turn.info for turn in reversed(episode.turns) if turn.info), {})
        lines = [
            transcript(episode),
            *(printable(f"{key}: {json.dumps(value, ensure_ascii=False)}") for key, value in info.items()),
        ]
        (folder / "transcripts").mkdir(exist_ok=True)
        write_text(folder / "transcripts" / f"episode-{number}.txt", "\n".join(lines) + "\n")
