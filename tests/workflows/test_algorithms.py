import pytest
from safetensors.torch import load_file
from toys import Echo, untimed

import drillyard
from drillyard import InputError
from drillyard.learners.algorithms import ALGORITHMS
from drillyard.runs.folder import Run

SIZES = {"warm_start": 0, "level": 1, "tasks_per_step": 6, "group_size": 6, "eval_episodes": 60, "lora_rank": 4}


class Once(Echo):
    def reset(self, task):
        self.max_turns = len(opening := super().reset(task))
        return opening


class Lottery(Echo):
    """What an episode is worth shows in its first observation."""

    def reset(self, task):
        self.prize = float(opening := super().reset(task))
        return opening

    def step(self, action):
        return drillyard.Step("", self.prize / 3 + (action == "1") / 10, done=True)


@pytest.mark.parametrize("name", [name for name, algorithm in ALGORITHMS.items() if not algorithm.remembers])
def test_every_algorithm_raises_held_out_success(name, quick):
    report = drillyard.train(
        Once, **quick | SIZES | {"steps": 40, "learning_rate": 2e-3, "tasks_per_step": 18}, algorithm=name
    )
    assert report["gain"]["interval"][0] > 0


def test_ppos_value_head_learns_is_saved_and_resumes(quick, tmp_path):
    options = quick | {"algorithm": "ppo", "warm_start": 0, "save_every": 2, "group_size": 1, "tasks_per_step": 16}
    drillyard.train(Lottery, **options | {"steps": 30, "learning_rate": 3e-3})
    lines = untimed(quick["out"])[0]
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-8)
    assert lines[0]["explained_variance"] < 0.1 < 0.3 < lines[-1]["explained_variance"]
    assert min(lines[-1]["kl"], lines[-1]["entropy"]) > 0
    assert 0 <= lines[-1]["clipped"] < 1

    drillyard.train(Lottery, **options | {"steps": 3, "learning_rate": 3e-3, "out": tmp_path / "parts"})
    drillyard.resume(tmp_path / "parts", steps=30, env=Lottery)
    assert untimed(tmp_path / "parts") == untimed(quick["out"])

    drillyard.train(Lottery, **options | {"model": quick["out"], "steps": 0, "out": tmp_path / "later"})
    heads = [load_file(tmp_path / run / "adapter" / "value_head.safetensors") for run in ("run", "parts", "later")]
    assert heads[0]["weight"].any()
    assert all(head["weight"].equal(heads[0]["weight"]) for head in heads)


def test_dapo_plays_other_tasks_in_place_of_equal_groups(quick):
    drillyard.train(Once, **quick | SIZES | {"steps": 1, "group_size": 2}, algorithm="dapo")
    episodes = Run(quick["out"]).store().get("reward", 1)
    lively = [first.reward != second.reward for first, second in zip(episodes[::2], episodes[1::2], strict=True)]
    second = 6 - sum(lively[:6])
    assert 6 < len(lively) == 6 + second + 6 - sum(lively[: 6 + second])
    assert len({episode.task for episode in episodes}) == len(lively)


def test_a_rule_of_ones_own_decides_what_is_learned(quick, tmp_path):
    (tmp_path / "rule.py").write_text(
        "def threes(group):\n"
        "    return [[float(turn.reply.text == '3') - 0.5 for turn in episode.turns] for episode in group]\n"
    )
    drillyard.train(Once, **quick | SIZES | {"steps": 10}, algorithm=f"{tmp_path}/rule.py:threes")
    assert {episode.turns[0].reply.text for episode in Run(quick["out"]).store().get("after", 10)} == {"3"}


def test_a_rule_without_a_file_is_given_again_on_resume(quick):
    def rule(group):
        return [episode.reward for episode in group]

    drillyard.train("toys:Echo", **quick, algorithm=rule)
    with pytest.raises(InputError, match="algorithm=function"):
        drillyard.resume(quick["out"], steps=5)
    assert drillyard.resume(quick["out"], steps=5, algorithm=rule)["steps"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [({"algorithm": "grpoo"}, "Did you mean 'grpo'"), ({"algorithm": "rloo", "group_size": 1}, "must be 2 or more")],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        drillyard.train("toys:Echo", model="never loaded", **options)
