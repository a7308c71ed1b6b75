"""Ctrl-C during training."""

import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from drillyard import team
from drillyard.runs.folder import Run


@contextmanager
def uninterrupted(presses: int | None = None) -> Iterator[list[bool]]:
    """Hold Ctrl-C back until the block ends, or until it has been pressed so often. Yields the presses so far."""
    held: list[bool] = []
    if threading.current_thread() is not threading.main_thread():  # which alone receives signals
        yield held
        return

    def hold(*_: object) -> None:
        held.append(True)
        if len(held) == presses:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        signal.raise_signal(signal.SIGINT)


def stopped(run: Run, step: int) -> KeyboardInterrupt:
    """The interrupt that says how to go on from the checkpoint of `step`."""
    command = shlex.join(["drillyard", "resume", str(run.path)])
    how = "the same call and resume=True" if run.verb == "fit" else command
    if not team.leads():  # it has saved nothing
        return KeyboardInterrupt()
    return KeyboardInterrupt(f"Stopped and saved at step {step}. Continue with: {how}")
