"""`drillyard resume`, for each verb that makes a run."""

import os
from typing import Any

from drillyard import team
from drillyard.errors import InputError
from drillyard.learners.credit import Rule
from drillyard.runs.folder import Run
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.evaluate import resume_evaluation
from drillyard.workflows.setup import EnvLike
from drillyard.workflows.sft import resume_sft
from drillyard.workflows.train import resume_training


@team.joined()
def resume(
    run: str | os.PathLike[str],
    steps: int | None = None,
    *,
    env: EnvLike | None = None,
    env_options: dict[str, Any] | None = None,
    store: str | None = None,
    algorithm: Rule | None = None,
    player: dict[str, Any] | None = None,
    reward: Any = None,
    solved: Any = None,
    tool: Any = None,
) -> Figures:
    """Continue a run from its last checkpoint, to `steps` in all after any warm start, and return its report.

    The keywords give again what the run folder could not keep: a class or function with no file, a secret, an object.
    """
    folder = team.led(lambda: Run.named(run))
    functions = {"player": player, "reward": reward, "solved": solved, "tool": tool}
    if folder.verb == "fit":
        raise InputError(f"{run} was made by fit, which needs your module and data. Call it again with resume=True.")
    if folder.verb == "eval":
        if team.size() > 1:
            raise InputError("An evaluation runs in one process. Resume it without torchrun.")
        if steps or store:
            raise InputError(f"{run} holds an evaluation, which has no steps and no other store.")
        return resume_evaluation(folder, env, env_options=env_options, **functions)
    with folder.writing():
        if folder.verb == "sft":
            if env or env_options or store:
                raise InputError(f"{run} was made by sft, which has no environment and no store. Give only --steps.")
            return resume_sft(folder, steps)
        given = {"steps": steps, "env_options": env_options, "store": store, "algorithm": algorithm}
        return resume_training(folder, env, given | functions)
