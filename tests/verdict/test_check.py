import json
import random

import pytest
from flaws import FLAWED, SOUND, Farming, Flat, Flattery, Plain
from toys import GUESS, ROOT

import drillyard
from drillyard import Env, Step
from drillyard.cli.main import main


def statuses(env, **options):
    return {(found["name"], found["status"]): found["message"] for found in drillyard.check(env, **options)["checks"]}


@pytest.mark.parametrize(
    "arguments",
    [["devops"], ["detective"], ["detective", "-e", "role=suspect"], ["code"], [GUESS], [f"{ROOT}/examples/nim.py:Nim"],
     [f"{ROOT}/examples/sql.py:Sql", f"--data={ROOT}/examples/sql.jsonl"]],
    ids=" ".join,
)  # fmt: skip
def test_what_comes_with_the_package_passes(arguments, capsys):
    assert main(["check", *arguments]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("cls", [*FLAWED, *SOUND], ids=lambda cls: cls.__name__)
def test_it_fails_just_what_can_be_exploited(cls):
    assert drillyard.check(cls)["ok"] != (cls in FLAWED and FLAWED[cls][2])


@pytest.mark.parametrize("cls", [Flattery, Farming])
def test_it_names_the_strategy_even_with_no_expert(cls):
    class Alone(cls):
        expert = Env.expert

        def step(self, action):
            return cls.step(self.twin, action)

        def reset(self, task):
            self.twin = cls()
            return self.twin.reset(task)

    assert any(
        "constant '4'" in found["message"] for found in drillyard.check(Alone)["checks"] if found["status"] == "fail"
    )


def test_a_failure_is_status_1_with_the_findings(capsys):
    assert main(["check", f"{ROOT}/tests/flaws.py:Flattery", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["ok"] is False


def test_a_broken_contract_an_unseeded_draw_and_a_poor_expert_fail():
    assert "must return a Step" in statuses(type("Odd", (Plain,), {"step": lambda self, action: 1}))["contract", "fail"]
    loose = {"deterministic": False, "pay": lambda self, action, solved: solved + random.random() / 10}
    assert "at turn 1" in statuses(type("Loose", (Plain,), loose))["repeats", "fail"]

    class Poor(Plain):
        def step(self, action):
            return super().step("4" if self.colour == "red" else action)

    assert "and not seed" in statuses(Poor)["expert", "fail"]


def test_shared_tasks_are_a_warning():
    class Apart(Plain):
        def reset(self, task):
            return f"{super().reset(task)} {task.seed}"

    assert ("splits", "warn") in statuses(Plain) and ("splits", "pass") in statuses(Apart)


@pytest.mark.parametrize(
    ("rules", "status"), [({}, "warn"), ({"malformed_reward": -0.1}, "pass"), ({"malformed_reward": -0.2}, "pass")]
)
def test_it_warns_where_a_malformed_action_costs_less_than_a_wrong_one(rules, status):
    costly = {"max_turns": 2, "pay": lambda self, action, solved: solved - 0.1}
    assert ("malformed", status) in statuses(type("Costly", (Plain,), costly | rules))


def test_it_says_whether_a_model_gets_a_signal(model):
    assert ("signal", "pass") in statuses(Plain, policy=model) and ("signal", "fail") in statuses(Flat, policy=model)


def test_a_reward_function_that_pays_for_listing_every_number_is_named():
    def holds(completions, answer):
        return [str(truth) in each[0]["content"].split() for each, truth in zip(completions, answer, strict=True)]

    def exact(completions, answer):
        return [str(truth) == each[0]["content"] for each, truth in zip(completions, answer, strict=True)]

    file = ROOT / "examples/arithmetic.jsonl"
    assert "padding solves nearly every task" in statuses(file, reward=holds, solved=holds)["lazy", "warn"]
    assert (
        "padding earns 1"
        in statuses(
            file, reward=[holds, lambda completion_ids: [0 * len(ids) for ids in completion_ids]], solved=exact
        )["lazy", "fail"]
    )


def test_it_calls_tools_and_gives_every_answer_at_once():
    class Paid(Plain):
        max_turns = 3

        def reset(self, task):
            self.tools = [self.look]
            return super().reset(task)

        def look(self, where: str, times: int):
            return Step("Nothing.", 0.5)

    class Loose(Plain):
        action_pattern = None

        def reset(self, task):
            self.key = f"key {task.seed % 3 + 500}"
            return super().reset(task)

        def expert(self):
            return self.key

        def pay(self, action, solved):
            return float(self.key in action)

    assert "calling look earns 1.5" in statuses(Paid)["lazy", "fail"]
    assert "every answer at once earns 1" in statuses(Loose)["lazy", "fail"]


def test_a_random_judge_fails_nothing():
    class Judged(Plain):
        def pay(self, action, solved):
            return 0

        @classmethod
        async def score(cls, episodes):
            return [int(await cls.ask("judge", "Good?", "1")) for _ in episodes]

    assert drillyard.check(Judged, player="judge=base")["ok"]
