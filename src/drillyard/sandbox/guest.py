"""The first process of a sandbox that runs Python for a grading. All ends when its child or its input does."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` is slow to import
import marshal
import os
import resource
lazy from typing import Any

from drillyard.sandbox import answerer, examiner, supervisor


def watch(child: int, pipes: tuple[int, int], terms: dict[str, Any]) -> None:
    def end(*_: object) -> None:
        supervisor.kill(child)
        signal.setitimer(signal.ITIMER_REAL, 0)
        supervisor.leave(terms)

    def measure(*_: object) -> None:
        if supervisor.is_overfull(terms):
            end()
        signal.setitimer(signal.ITIMER_REAL, supervisor.MEASURE)

    for descriptor in pipes:
        os.close(descriptor)
    signal.signal(signal.SIGCHLD, end)
    signal.signal(signal.SIGALRM, measure)
    signal.setitimer(signal.ITIMER_REAL, supervisor.MEASURE)
    if not os.waitpid(child, os.WNOHANG)[0]:
        os.read(0, 1)
    end()


def main(role: str, terms: dict[str, Any], pipes: tuple[int, int], job: object) -> None:
    supervisor.move_in(terms)
    if child := os.fork():
        watch(child, pipes, terms)
    os.setsid()
    supervisor.confine(terms)
    resource.setrlimit(resource.RLIMIT_CPU, (int(terms["seconds"]),) * 2)
    results = os.dup(1) if role == "examiner" else -1
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    incoming, outgoing = open(pipes[0], "rb"), open(pipes[1], "wb")  # noqa: SIM115  # they last as long as the process
    try:
        if role == "examiner":
            with open(results, "wb") as file:
                marshal.dump(examiner.examine(incoming, outgoing, job), file)
        else:
            answerer.serve(incoming, outgoing, job)
    finally:
        os._exit(0)
