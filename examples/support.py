"""A support agent with native tool calls, a simulated customer and a judge.

drillyard train examples/support.py:Support
"""

import asyncio
from typing import ClassVar

from drillyard import Env, Step, Task, Unavailable

ITEMS = {"train": ["lamp", "kettle", "chair", "radio", "clock"], "validation": ["fan", "rug"], "test": ["desk", "vase"]}


class Support(Env):
    system = "You work for a shop. Refund an order that is broken, and cancel one that is late. Then tell the customer."
    max_turns = 3
    asks = ("customer", "judge")
    defaults: ClassVar = {
        "model": "ibm-granite/granite-4.0-350m",
        "player": {"customer": "base", "judge": "base"},
        "player_max_new_tokens": 24,
        "max_new_tokens": 40,
        "learning_rate": 4e-5,  # this model falls apart at the usual rate
        "temperature": 1.3,  # or it may settle on one tool for every order
        "steps": 11,
        "tasks_per_step": 4,
        "group_size": 4,
        "eval_episodes": 40,
    }

    async def reset(self, task: Task) -> str:
        self.order, self.kind = task.rng.randint(100, 999), ["broken", "late"][task.seed % 2]
        self.tools, self.done = [self.refund, self.cancel], []
        brief = (
            f"As a customer, tell a shop in one sentence that your {task.rng.choice(ITEMS[task.split])} is {self.kind}."
        )
        complaint = await self.ask("customer", brief, rf"My ([a-z]{{1,9}} ){{1,3}}{self.kind}[.!]")
        return f"{complaint} The order number is {self.order}."

    def refund(self, order: int) -> str:
        """Refund an order that is broken."""
        self.done.append(("broken", order))
        return "Refunded."

    def cancel(self, order: int) -> str:
        """Cancel an order that is late."""
        self.done.append(("late", order))
        return "Cancelled."

    def step(self, action: str) -> Step:
        """A reply to the customer ends the episode. The truth is in the shop's books, not with the judge."""
        solved = self.done == [(self.kind, self.order)] and bool(action.strip()) and not action.truncated
        return Step([], {"books": float(solved), "acted": 0.2 * bool(self.done)}, done=True, solved=solved)

    @classmethod
    async def score(cls, episodes):
        async def grade(episode):
            if not (reply := episode.turns[-1].reply.action.strip()):
                return 0.0
            question = f"Does this reply say that an order was refunded or cancelled? Answer Yes or No.\n\n{reply}"
            verdict = (await cls.ask("judge", question, "Yes|No")).strip(" .\n").lower()
            if verdict not in ("yes", "no"):  # no pattern reaches a served judge
                raise Unavailable(f"The judge said {verdict!r}")
            return 0.2 * (verdict == "yes")

        return await asyncio.gather(*map(grade, episodes))
