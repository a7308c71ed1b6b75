"""A two-player game, learned by self-play. Each evaluation is against the policy that the run began with.

drillyard train examples/nim.py:Nim
"""

from typing import ClassVar

from drillyard import Env, Step, Task


class Nim(Env):
    system = "We take 1, 2 or 3 stones in turn. Whoever takes the last stone wins. Reply with one digit."
    max_turns = 8
    malformed_reward = -1.0
    asks = ("rival",)
    defaults: ClassVar = {"player": {"rival": "self"}, "player_temperature": 1.0, "steps": 50, "learning_rate": 2e-4}

    async def reset(self, task: Task) -> str:
        self.stones = task.rng.randint(5, 11)
        self.rival = [{"role": "system", "content": self.system}]  # the game as the rival sees it
        if task.rng.random() < 0.5:
            await self.rival_moves()
        return self.board()

    async def step(self, action: str) -> Step:
        self.stones -= int(action)
        if self.stones == 0:
            return Step("You win.", 1.0, done=True, solved=True)
        await self.rival_moves()
        return Step(self.board()) if self.stones else Step("You lose.", -1.0, done=True)

    def board(self) -> str:
        self.action_pattern = f"[1-{min(self.stones, 3)}]"
        return f"Stones left: {self.stones}"

    async def rival_moves(self) -> None:
        self.rival.append({"role": "user", "content": self.board()})
        move = await self.ask("rival", self.rival, self.action_pattern)
        self.rival.append({"role": "assistant", "content": move})
        self.stones -= int(move)
