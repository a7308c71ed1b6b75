"""The contract between an environment and the rest of the program."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from drillyard.errors import InputError
from drillyard.records import Episode, Message, Observation, Step, Task, checked_chat


class Env:
    """A task of several turns. Write `reset` and `step`; the rest is optional, and any method may be async.

    Each episode gets its own instance. `reset` and `step` may set the attributes as they go.
    """

    system: str = ""
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] = ()  # functions, which are called, or JSON schemas
    max_turns: int = 10
    action_pattern: str | None = None  # a regular expression that every action given to `step` matches whole
    malformed_reward: float = 0.0  # for a turn whose action breaks the pattern
    reminder: str = ""  # answers such an action, which may then be tried once more within its turn
    timeout_reward: float = 0.0  # for running out of turns
    kind: str | None = None  # groups the results
    task_id: str | None = None  # episodes with the same id count as one task in intervals
    levels: int = 1
    deterministic: bool = False  # the same task and actions always give the same steps
    knows_success: bool = True  # false where `Step.solved` means nothing
    expert_success: float = 0.9  # the least share of tasks that `check` expects the expert to solve
    notice: str = ""  # set by the constructor: something about this machine that a reader of the results must know
    defaults: ClassVar[Mapping[str, Any]] = {}  # training options that suit this environment
    asks: ClassVar[Collection[str] | None] = None  # the names that `ask` is called with, to catch a misspelt --player
    players: Mapping[
        str, Callable[[list[Message], str | None], Awaitable[str]]
    ] = {}  # those that are bound; set before `reset`

    def reset(self, task: Task) -> Observation | Awaitable[Observation]:
        """Start the episode that `task` decides, and return the first observation."""
        raise NotImplementedError("an environment needs a `reset` method")

    def step(self, action: str) -> Step | Awaitable[Step]:
        raise NotImplementedError("an environment needs a `step` method")

    def expert(self) -> str | Awaitable[str]:
        """A scripted player's next action, from what a player can see."""
        raise NotImplementedError("this environment has no `expert` method")

    @classmethod
    def score(cls, episodes: Sequence[Episode]) -> Any:
        """One more reward for each of a task's finished episodes. It may `ask`, and may be a plain method."""
        raise NotImplementedError("this environment has no `score` method")

    async def ask(self, name: str, messages: str | Sequence[Message], pattern: str | None = None) -> str:
        """A reply from the model that `--player NAME=P` names. It is batched across episodes, and never trained on."""
        if name not in self.players:
            asker = getattr(self, "__name__", type(self).__name__)  # in `score`, self is the class
            raise InputError(
                f"{asker} asks the player '{name}'. Name a model with --player {name}=P, or pass {name}=random."
            )
        return await self.players[name](checked_chat(messages), pattern)

    def close(self) -> Awaitable[None] | None:
        """Free what the episode held."""
        return None
