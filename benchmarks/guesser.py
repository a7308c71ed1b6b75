"""A start for measuring what rewards alone add to the detective: the expert's routine, without its deduction."""

import re

from drillyard.envs.detective.env import Detective
from drillyard.envs.detective.expert import deduce


class Guesser(Detective):
    """Its expert misreads the log in half of the cases, so that imitating it leads to chance."""

    knows_success = False  # or only the cases that it got right would be imitated

    def reset(self, task):
        self.misreads = task.seed // 2 % 2
        return super().reset(task)

    def expert(self):
        swap = {"empty": "occupied", "occupied": "empty"} if self.misreads else {}
        read = {
            action: re.sub("empty|occupied", lambda word: swap.get(word[0], word[0]), reply)
            for action, reply in self._replies.items()
        }
        return deduce(self._case.briefing, read)
