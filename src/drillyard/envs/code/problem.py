"""A program with its tests, and the buggy code that a task starts from."""

import random
from dataclasses import dataclass
from functools import lru_cache

from drillyard.envs.code import bugs
from drillyard.errors import Unavailable
from drillyard.sandbox.backends import Backend
from drillyard.sandbox.grading import Suite, grade

LEVELS = ("easy", "medium", "hard")
FEWEST, MOST, SLACK = 100_000, 5_000_000, 10  # one call may take SLACK times par, within these operations
TRIES = 12  # at a bug that breaks a test


@dataclass(frozen=True)
class Problem:
    id: str
    program: str  # equal for problems that must stay on one side of the split
    description: str
    suite: Suite
    fix: str | None = None
    buggy: str | None = None  # None where bugs are injected into the fix
    level: int | None = None  # None where it serves at every level
    par: int = MOST // SLACK  # the operations that earn the whole reward for speed, where there is no fix to count


@dataclass(frozen=True)
class Repair:
    buggy: str
    kind: str | None
    par: int
    limit: int  # the most operations of one call


@lru_cache(1024)
def set_up(problem: Problem, level: int, seed: str, backend: Backend) -> Repair:
    """The fix must pass every test, and the buggy code must not."""
    par = problem.par
    if problem.fix is not None:
        best = grade(problem.fix, problem.suite, MOST, backend)
        if not best.solved:
            raise Unavailable(f"Its own solution fails a test: {next(filter(None, best.failures), 'an assertion')}")
        par = max(best.operations, 1)
    limit = min(max(SLACK * par, FEWEST), MOST)

    def breaks(code: str) -> bool:
        return not grade(code, problem.suite, limit, backend).solved

    if problem.buggy is not None:
        if not breaks(problem.buggy):
            raise Unavailable("Its buggy code already passes every test")
        return Repair(problem.buggy, None, par, limit)

    assert problem.fix
    lines, rng, chosen = problem.fix.split("\n"), random.Random(seed), list[bugs.Bug]()
    for kinds in bugs.KINDS[level]:
        free = [bug for bug in bugs.shuffled(lines, kinds, rng) if all(bug.line != other.line for other in chosen)]
        if bug := next((bug for bug in free[:TRIES] if breaks(bugs.planted(lines, [bug]))), None):
            chosen.append(bug)
    if not (chosen and breaks(buggy := bugs.planted(lines, chosen))):
        raise Unavailable("No bug that was tried breaks its tests")
    return Repair(buggy, chosen[0].kind, par, limit)
