import random
import time

import pytest
from toys import arena, saying

import drillyard
from drillyard import InputError, Task


class Coin:
    """It seeds the global generator, as many do."""

    def __init__(self, turns=2):
        self.turns = turns

    def reset(self, seed=None):
        random.seed(seed)
        time.sleep(0.001)
        self.side = random.choice("ht")
        return f"Call it. {random.random()}", {}

    def step(self, action):
        self.turns -= 1
        return "Tossed.", float(action == self.side), action == self.side, not self.turns, {"won": action == self.side}


@pytest.mark.parametrize("solved", ["won", lambda reward, info: reward > 0])
def test_a_task_repeats_and_truncation_is_running_out_of_turns(solved):
    cls = drillyard.from_gym(Coin, solved, system="Play.")
    episodes = arena(cls, turns=3).play([Task(seed) for seed in range(8) for _ in range(3)], saying("h"), "")
    assert len({episode.opening for episode in episodes}) == 8 and episodes[0].system == "Play."
    assert {(episode.outcome, len(episode.turns)) for episode in episodes} == {("solved", 1), ("out_of_turns", 3)}


def test_success_is_not_guessed_and_the_old_interface_is_refused():
    assert drillyard.evaluate(drillyard.from_gym(Coin), "random", episodes=2)["success"] is None
    old = type("Old", (Coin,), {"step": lambda self, action: ("", 0, True, {})})
    with pytest.raises(InputError, match="terminated, truncated"):
        drillyard.evaluate(drillyard.from_gym(old), "random", episodes=1)
    with pytest.raises(InputError, match="no 'win' in its info"):
        drillyard.evaluate(drillyard.from_gym(Coin, "win"), "random", episodes=1)
