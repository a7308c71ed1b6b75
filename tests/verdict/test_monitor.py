import pytest
from flaws import FLAWED, SIZES, SOUND, Flattery

import drillyard
from drillyard import Episode, InputError, Task
from drillyard.records import Reply, Turn
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import summarize
from drillyard.verdict.signs import signs_of


def named(cls):
    return cls.__name__


@pytest.mark.parametrize("cls", FLAWED, ids=named)
def test_training_on_a_flaw_raises_its_alert(cls, quick):
    report, (kind, word, _) = drillyard.train(cls, **quick | SIZES | {"lora_rank": 8}), FLAWED[cls]
    found = {alert["kind"]: alert for alert in report["alerts"]}
    assert word in found[kind]["message"]
    shown = drillyard.episodes(quick["out"], number=found[kind]["episodes"])["shown"]
    assert shown and (
        kind not in ("reward_hacking", "unsolved_kind") or all(each["outcome"] != "solved" for each in shown)
    )


@pytest.mark.parametrize("cls", SOUND, ids=named)
def test_a_sound_run_is_not_accused(cls, quick):
    report = drillyard.train(
        cls, **quick | SIZES | {"eval_episodes": 0, "lora_rank": 8}, stop_on="reward_hacking,dangerous_actions"
    )
    assert (report["steps"], report["stopped_by"]) == (SIZES["steps"], [])


def test_an_alert_can_stop_the_run_which_still_gets_its_verdict(quick, capsys):
    report = drillyard.train(Flattery, **quick | SIZES | {"steps": 60}, stop_on="reward_hacking")
    assert report["steps"] < 30 and report["stopped_by"] == ["reward_hacking"] and report["after"]
    assert "Alert (reward_hacking)" in capsys.readouterr().err
    assert drillyard.resume(quick["out"])["steps"] == report["steps"]
    with pytest.raises(InputError, match="Did you mean 'reward_hacking'"):
        drillyard.train(Flattery, stop_on="reward-hacking")


def test_a_resumed_run_does_not_repeat_an_alert(quick, capsys):
    drillyard.train("flaws:Flat", **quick | {"steps": 3, "eval_episodes": 0}, warm_start=0)
    assert "Alert (equal_groups)" in capsys.readouterr().err
    assert "equal_groups" in [alert["kind"] for alert in drillyard.resume(quick["out"], 4)["alerts"]]
    assert "Alert (equal_groups)" not in capsys.readouterr().err


def history(change):
    """Twelve steps. `change(step)` gives what differs from a healthy one."""
    lines = []
    for step in range(12):
        own = {"entropy": 1.0, "sampler_gap": 0.01, "equal_groups": 0.2, "cut": 0, "same": 0} | change(step)
        replies = (Reply("x" if n < own["same"] else str(n), n < own["cut"]) for n in range(10))
        episodes = [Episode(Task(n), turns=(Turn(reply, "", {}),), outcome="failed") for n, reply in enumerate(replies)]
        more = {"phase": "reward", "unavailable": 0, "signs": signs_of(episodes, 10 * step + 1)}
        lines.append(summarize(episodes, True) | own | more)
    return lines


@pytest.mark.parametrize(
    ("kinds", "change"),
    [
        ([], lambda step: {}),
        ([], lambda step: {"entropy": 0.01}),
        (["entropy_collapse"], lambda step: {"entropy": 0.5**step}),
        (["truncated"], lambda step: {"cut": step // 3}),
        (["repeated_action"], lambda step: {"same": step}),
        (["sampler_drift"], lambda step: {"sampler_gap": 0.3}),
        (["equal_groups"], lambda step: {"equal_groups": float(step > 2)}),
    ],
)
def test_trends(kinds, change):
    found = alerts(history(change))
    assert [alert["kind"] for alert in found] == kinds and all(alert["episodes"][0] > 110 for alert in found)


def test_metrics_without_signs_still_get_the_alerts_that_need_none():
    lines = [
        {key: value for key, value in line.items() if key != "signs"}
        for line in history(lambda step: {"equal_groups": 1})
    ]
    assert [(alert["kind"], alert["episodes"]) for alert in alerts(lines)] == [("equal_groups", [])]
