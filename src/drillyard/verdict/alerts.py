"""Signs in a run's metrics that it cannot be learning what it should."""

from collections.abc import Sequence
from typing import Any

EARLY = 3  # steps


def alerts(metrics: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    steps = [line for line in metrics if line["phase"] == "reward"]
    found = {}
    if len(steps) >= EARLY and all(line.get("equal_groups") == 1 for line in steps):
        found["equal_groups"] = (
            "In every group so far, all episodes got the same reward, so there is nothing to learn from. "
            "If the task is too hard, add partial rewards, an action pattern or an expert for a warm start; "
            "if the replies are all alike, raise --temperature or --group-size."
        )
    if len(steps) >= EARLY and steps[-1].get("remembered") == 0:
        found["empty_memory"] = (
            "No episode has been solved, so the memory is empty. Try a warm start, an easier level or a larger model."
        )
    if any(line["unavailable"] for line in metrics):
        found["unavailable"] = "Some training episodes were set aside, because the environment was unavailable."
    if any(line["dropped_turns"] for line in metrics):
        found["dropped_turns"] = "Old turns were left out of some prompts to fit the context. See --context."
    if any(line["truncated_turns"] > line["turns"] * line["episodes"] / 2 for line in steps[-1:]):
        found["truncated"] = "Most replies are cut by the length limit. Raise --max-new-tokens if they need the room."
    return [{"kind": kind, "message": message} for kind, message in found.items()]
