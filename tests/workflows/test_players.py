import asyncio
import time
from dataclasses import replace

import pytest
from toys import Echo, arena, saying, untimed

import drillyard
from drillyard import Env, InputError, Step, Task
from drillyard.records import Reply
from drillyard.runs.folder import Run


class Panel(Env):
    """Asks two questions side by side, and then one more."""

    max_turns, deterministic, asks = 2, True, ("npc",)
    closed = 0

    async def reset(self, task):
        return await self.ask("npc", f"open {task.seed}")

    async def step(self, action):
        both = await asyncio.gather(*(self.ask("npc", f"{action} {side}") for side in "ab"))
        return Step(
            await self.ask("npc", [{"role": "system", "content": "brief"}, {"role": "user", "content": both[1]}])
        )

    def close(self):
        Panel.closed += 1


class Gossip(Echo):
    async def step(self, action):
        step = super().step(action)
        said = await self.ask("npc", [{"role": "system", "content": "the brief"}, {"role": "user", "content": "hello"}])
        return replace(step, observation=f"{step.observation} {said}")


def test_questions_are_batched_in_order_and_recorded_and_the_wait_is_not_the_environments():
    batches = []

    def npc(views):
        batches.append([view.episode.messages()[-1]["content"] for view in views])
        time.sleep(0.6 * (len(batches) == 2))
        return [Reply(text.upper()) for text in batches[-1]]

    episodes = replace(arena(Panel, timeout=0.5), players={"npc": lambda: npc}).play(
        [Task(1), Task(1)], saying("x"), ""
    )
    assert batches == [["open 1"] * 2, *[["x a", "x b"] * 2, ["X B"] * 2] * 2]
    assert [(said["turn"], said["reply"]) for said in episodes[1].asked[:4]] == [
        (0, "OPEN 1"),
        (1, "X A"),
        (1, "X B"),
        (1, "X B"),
    ]
    assert "brief" not in str(episodes[1].messages())


def test_a_player_that_fails_stops_the_play_and_the_environments_close():
    Panel.closed = 0
    with pytest.raises(InputError, match="ZeroDivisionError"):
        drillyard.evaluate(Panel, "random", episodes=3, player={"npc": lambda messages: 1 / 0})
    assert Panel.closed >= 3


@pytest.mark.parametrize(
    ("player", "message"),
    [({}, "Name a model with --player npc=P"), ("npcs=base", "Did you mean 'npc'"), ("npc=base", "which has none")],
)
def test_a_missing_or_misspelt_player_is_named(player, message):
    with pytest.raises(InputError, match=message):
        drillyard.evaluate(Panel, "random", episodes=1, player=player)


def said(run, phase, step):
    return {asked["reply"] for episode in Run(run).store().get(phase, step) for asked in episode.asked}


def test_training_changes_neither_base_nor_another_model_but_self_follows(quick, tmp_path):
    options = quick | {
        "warm_start": 4,
        "steps": 2,
        "player_temperature": 0,
        "player_max_new_tokens": 8,
        "warm_learning_rate": 0.05,
    }
    replies = {}
    for name, choice in {"base": "base", "model": quick["model"], "self": "self"}.items():
        drillyard.train(Gossip, **options | {"out": tmp_path / name}, player={"npc": choice})
        replies[name] = [said(tmp_path / name, "before", 0), said(tmp_path / name, "reward", 6)]
    assert replies["base"] == replies["model"] == [replies["self"][0]] * 2
    assert replies["self"][0] != replies["self"][1]
    assert untimed(tmp_path / "base") == untimed(tmp_path / "model")


def test_a_run_with_a_sampling_player_resumes_bit_for_bit(quick, tmp_path):
    options = quick | {"warm_start": 1, "player": "npc=base", "player_max_new_tokens": 3}
    drillyard.train(Gossip, **options)
    drillyard.train(Gossip, **options | {"steps": 2, "out": tmp_path / "parts"})
    drillyard.resume(tmp_path / "parts", steps=4, env=Gossip)
    assert untimed(tmp_path / "parts") == untimed(quick["out"])
    assert len(said(quick["out"], "reward", 5)) > 1
    with pytest.raises(InputError, match="needs frozen weights"):
        drillyard.train(Gossip, **options | {"full": True, "lora_rank": None, "out": tmp_path / "full"})
