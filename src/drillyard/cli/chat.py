"""`drillyard chat`: a line of standard input is a message, and the reply goes to standard output."""

import sys
from typing import Any, TextIO

import drillyard
from drillyard.records import Action, Message, Reply
from drillyard.views.transcript import printable


def chat(output: TextIO, run: str, **options: Any) -> list[Message]:
    """Returns the conversation when the input ends."""
    speaker, messages = drillyard.load(run, **options), list[Message]()
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        print(prompt, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return messages
        if line.strip():
            messages.append({"role": "user", "content": line.rstrip("\r\n")})
            messages.append(reply := speaker.reply(messages))
            print(printable(Reply.of(Action.of(reply)).text.replace("\r\n", "\n")), file=output, flush=True)
            if reply.get("truncated"):
                print("(cut at --max-new-tokens)", file=sys.stderr)
