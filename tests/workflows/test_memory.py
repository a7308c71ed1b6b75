import json
from dataclasses import replace

import pytest
from servers import chat, mock
from toys import Echo, untimed

import drillyard
from drillyard import DrillyardError, Env, Episode, InputError, Step, Task
from drillyard.learners.memory import Memory
from drillyard.records import Reply, Turn
from drillyard.runs.folder import Run

pytestmark = pytest.mark.usefixtures("own_reply_cache")
CAPITALS = {"France": "Paris", "Peru": "Lima", "Kenya": "Nairobi"}


class Quiz(Env):
    max_turns, levels = 1, 2

    def reset(self, task):
        self.country = task.rng.choice(list(CAPITALS))
        return f"Question {task.seed}: {self.country}"

    def step(self, action):
        return Step("Noted.", float(right := action == self.expert()), done=True, solved=right)

    def expert(self):
        return CAPITALS[self.country]


def copycat(messages):
    """Repeats the nearest example, and with none knows only of France."""
    return messages[-2]["content"] if len(messages) > 1 else "Paris"


def solved(seed, opening, reward=1.0, **fields):
    turn = Turn(Reply(f"answer {seed}"), "Right.", {"reward": reward})
    return Episode(Task(seed), opening=opening, turns=(turn,), outcome="solved", **fields)


def test_the_most_alike_are_recalled_and_never_the_tasks_own():
    episodes = [solved(1, "disk full"), solved(2, "port busy", task_id="p"), solved(3, "port closed"), solved(4, "x")]
    memory = Memory([], shown=2, room=99).after(episodes, 9)

    def recalled(episode, memory=memory):
        return [entry["messages"][-1]["content"] for entry in memory.recall(episode)]

    asking = Episode(Task(9), opening="the port is busy")
    assert recalled(asking) == ["answer 2", "answer 3"]
    assert "answer 2" not in recalled(replace(asking, task_id="p"))
    assert recalled(replace(asking, turns=(Turn(Reply("ls"), "The disk is FULL", {}),)))[0] == "answer 1"
    assert recalled(asking, replace(memory, room=20)) == ["answer 2"]


def test_a_task_keeps_its_best_episode_and_the_oldest_go():
    episodes = [solved(1, "a", 2.0), solved(2, "b"), solved(1, "a", 0.5), solved(3, "c", 3.0)]
    assert [entry["reward"] for entry in Memory([], 1, 99).after(episodes, 2).entries] == [2, 3]


def test_it_learns_for_a_served_model_and_the_run_is_a_policy(tmp_path):
    with mock(chat(copycat)) as (url, posts):
        sizes = {"steps": 4, "eval_episodes": 30, "warm_start": 1, "recall": 2, "promote_window": 4}
        report = drillyard.train(Quiz, model=f"ollama:m@{url}", out=tmp_path / "run", temperature_decay=0.9, **sizes)
        assert report["before"]["success"] < 0.6 and report["after"]["success"] == 1
        assert [message["role"] for message in posts[-1]["messages"]] == ["user", "assistant"] * 2 + ["user"]
        assert "reward 1.00" in posts[-1]["messages"][0]["content"]
        assert drillyard.evaluate(Quiz, tmp_path / "run", episodes=10, seed=5)["success"] == 1
        assert drillyard.load(tmp_path / "run").reply("Peru?")["content"] == "Lima"
    temperatures = [line["temperature"] for line in untimed(tmp_path / "run")[0][1:]]
    assert temperatures == pytest.approx([1, 0.9**8, 0.9**16, 0.1])
    assert {post["options"]["temperature"] for post in posts} == {0, *temperatures}
    entries = json.loads((tmp_path / "run/memory.json").read_text())["memory"]["entries"]
    assert len(entries) == 48 and all(entry["task"].startswith("train/") for entry in entries)
    assert list(report["training"]["levels"]) == ["1", "2"] and len(report["training"]["quarters"]) == 4
    with pytest.raises(InputError, match="no weights"):
        drillyard.train(Quiz, model=tmp_path / "run", out=tmp_path / "more")


def test_a_run_that_lost_its_server_resumes_to_the_same_end(tmp_path):
    def failing(messages):
        return (500, b"") if len(posts) in outage else copycat(messages)

    with mock(chat(failing)) as (url, posts):
        options = {"model": f"openai:m@{url}", "steps": 6, "eval_episodes": 5, "warm_start": 0, "save_every": 2}
        outage = range(32, 99)
        with pytest.raises(DrillyardError, match="500"):
            drillyard.train(Quiz, out=tmp_path / "stopped", retries=0, **options)
        outage = ()
        drillyard.resume(tmp_path / "stopped", env=Quiz)
        drillyard.train(Quiz, out=tmp_path / "whole", reply_cache=False, **options)
    assert untimed(tmp_path / "stopped") == untimed(tmp_path / "whole")
    assert (tmp_path / "stopped/memory.json").read_text() == (tmp_path / "whole/memory.json").read_text()


def test_a_local_model_learns_by_memory_too(quick):
    report = drillyard.train(Echo, **quick, algorithm="memory")
    assert drillyard.evaluate(Echo, quick["out"], episodes=6, max_new_tokens=8) == report["after"]
    assert not (quick["out"] / "adapter").exists()


def test_an_empty_memory_is_reported(tmp_path):
    with mock(chat(lambda _: "No idea")) as (url, _):
        report = drillyard.train(Quiz, model=f"ollama:m@{url}", out=tmp_path / "run", smoke=True, warm_start=0, steps=3)
    assert [alert["kind"] for alert in report["alerts"]] == ["empty_memory"]


def test_fewer_episodes_are_shown_where_the_prompt_would_not_fit(tmp_path):
    with mock(chat(lambda seen: copycat(seen) if len(seen) <= 3 else (400, b"maximum context length"))) as (url, _):
        options = {"steps": 1, "warm_start": 1, "eval_episodes": 9}
        assert drillyard.train(Quiz, model=f"openai:m@{url}", out=tmp_path / "run", **options)["after"]["success"] == 1


def test_after_a_step_of_malformed_actions_the_reminder_comes_first(tmp_path):
    class Strict(Echo):
        reminder = "One digit!"

    with mock(chat(lambda _: "No")) as (url, _):
        drillyard.train(Strict, model=f"ollama:m@{url}", out=tmp_path / "run", smoke=True, warm_start=0)
    store = Run(tmp_path / "run").store()
    assert ["One digit!" in store.get("reward", step)[0].system for step in (1, 2)] == [False, True]
