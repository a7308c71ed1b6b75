import asyncio
import itertools
import sqlite3
import threading

import pytest
from toys import Echo, arena, play_one, saying

from drillyard import Env, InputError, Step, Task, Unavailable
from drillyard.policies.scripted import at_random, expert


def stepping(step, **attributes):
    return type(
        "Odd", (Env,), {"reset": lambda self, task: "Go.", "step": lambda self, action: step(action)} | attributes
    )


def test_running_out_of_turns_is_recorded_apart_from_losing():
    cls = stepping(lambda action: Step("", done=action != "wait", solved=action == "win"), max_turns=2)
    assert [play_one(cls, action).outcome for action in ("win", "lose", "wait")] == ["solved", "failed", "out_of_turns"]


def test_an_action_that_breaks_the_pattern_costs_its_turn_and_never_reaches_step():
    seen = []
    cls = stepping(
        lambda action: seen.append(action) or Step(""), action_pattern="[0-9]", max_turns=3, malformed_reward=-1
    )
    episode = play_one(cls, "12", " 3\n", "x")
    assert seen == ["3"]
    assert [turn.malformed for turn in episode.turns] == [True, False, True]
    assert episode.rewards == {"malformed": -2, "reward": 0}


def test_the_pattern_may_change_from_turn_to_turn():
    class Alternating(Env):
        action_pattern, max_turns = "a", 3

        def reset(self, task):
            return [{"role": "user", "content": "Go."}]

        def step(self, action):
            self.action_pattern = "b" if action == "a" else "a"
            return Step("")

    (episode,) = arena(Alternating).play([Task(0)], at_random, "")
    assert [turn.reply.text for turn in episode.turns] == ["a", "b", "a"]


def test_episodes_do_not_depend_on_how_many_run_at_once():
    tasks = [Task(seed // 3, level=2) for seed in range(12)]
    episodes = arena(Echo).play(tasks, at_random, "s")
    assert arena(Echo, parallel=5).play(tasks, at_random, "s") == episodes != arena(Echo).play(tasks, at_random, "t")
    assert len({episode.opening for episode in episodes[:3]}) == 1


def test_deterministic_episodes_share_an_instance_until_they_part():
    resets, closes = [], []

    class Shared(Echo):
        deterministic = True

        def reset(self, task):
            resets.append(self)
            return super().reset(task)

        def close(self):
            closes.append(self)

    tasks = [Task(1, level=2)] * 16
    arena(Shared).play(tasks, expert, "")
    assert len(resets) == 1
    assert arena(Shared).play(tasks, at_random, "") == arena(Echo).play(tasks, at_random, "")
    assert all(closes.count(instance) == 1 for instance in resets)


def test_a_false_claim_of_determinism_is_caught():
    counter = itertools.count()
    cls = stepping(lambda action: Step(""), reset=lambda self, task: str(next(counter)), deterministic=True)
    with pytest.raises(InputError, match="marked deterministic"):
        arena(cls).play([Task(0)] * 2, at_random, "")


def test_environments_wait_side_by_side():
    barrier = threading.Barrier(4, timeout=20)
    cls = stepping(lambda action: Step(str(barrier.wait()), done=True))
    episodes = arena(cls).play([Task(0)] * 4, saying("a"), "")
    assert {episode.turns[0].observation for episode in episodes} == {"0", "1", "2", "3"}


def test_an_instance_stays_on_one_thread():
    class Database(Env):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self, task):
            return "Go."

        def step(self, action):
            return Step(str(self.connection.execute("select 7").fetchone()[0]), done=True)

        def close(self):
            self.connection.close()

    assert play_one(Database, "a").turns[0].observation == "7"


def test_async_methods_work_inside_a_running_loop():
    class Async(Echo):
        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

    async def notebook():
        return arena(Async).play([Task(0)], expert, "")

    assert asyncio.run(notebook())[0].solved


def test_an_unavailable_episode_is_set_aside_and_the_rest_play_on():
    class Flaky(Echo):
        def reset(self, task):
            if task.seed == 1:
                raise Unavailable("no server")
            return super().reset(task)

    episodes = arena(Flaky).play([Task(0), Task(1), Task(2)], expert, "")
    assert [(one.outcome, one.fault) for one in episodes] == [
        ("solved", None),
        ("unavailable", "no server"),
        ("solved", None),
    ]


@pytest.mark.parametrize("method", ["__init__", "reset", "expert", "step"])
def test_any_method_may_be_unavailable(method):
    calls = itertools.count()

    def flaky(self, *arguments):
        if next(calls) % 3 == 0:
            raise Unavailable("no server")
        return getattr(Echo, method)(self, *arguments)

    cls = type("Flaky", (Echo,), {method: flaky, "close": lambda self: self.left.clear()})
    episodes = arena(cls).play([Task(seed) for seed in range(6)], expert, "")
    assert sorted(episode.outcome for episode in episodes) == ["solved"] * 4 + ["unavailable"] * 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda action: 1 / 0, r"Odd.step raised ZeroDivisionError: division by zero \(test_loop.py, line \d+\)"),
        (lambda action: exit(0), "raised SystemExit"),
        (lambda action: Step("", float("nan")), "gave nan for 'reward'"),
        (lambda action: Step("", {"speed": float("inf")}), "gave inf for 'speed'"),
        (lambda action: Step("", "1"), "finite number"),
        (lambda action: Step("", None), "finite number"),
        (lambda action: ("", 1.0, True), "must return a Step, not tuple"),
        (lambda action: Step(5), "gave int as its observation"),
    ],
)
def test_a_bug_stops_the_run_and_is_named(step, message):
    with pytest.raises(InputError, match=message):
        play_one(stepping(step), "a")


def test_a_hang_is_named():
    release = threading.Event()
    with pytest.raises(InputError, match=r"Odd.step did not return within 0.5 seconds"):
        play_one(stepping(lambda action: release.wait()), "a", timeout=0.5)
    release.set()


def test_info_is_copied_as_json_when_it_is_given():
    seen = []
    cls = stepping(lambda action: seen.append(action) or Step("", info={"seen": seen, "odd": [{1}, float("nan")]}))
    assert play_one(cls, "a", "b").turns[0].info == {"seen": ["a"], "odd": ["{1}", "NaN"]}
