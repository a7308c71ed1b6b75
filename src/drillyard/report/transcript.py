"""Episodes as plain text."""

import re
import sys

from drillyard.records import Episode, Observation, Turn, as_messages

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a model or an environment cannot steer the terminal."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def transcript(episode: Episode) -> str:
    turns = (_turn(turn, echo=True) for turn in episode.turns)
    return printable("\n".join([_text(episode.opening), *turns, ending(episode)]))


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
