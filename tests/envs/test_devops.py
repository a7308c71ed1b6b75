import random
import re
from contextlib import closing
from typing import get_args

import pytest
from toys import arena, saying

import drillyard
from drillyard import InputError, Task
from drillyard.envs.devops import Devops, Fault
from drillyard.envs.devops.catalog import FAULTS
from drillyard.envs.devops.names import KEYS, PACKAGES, WORDS, Names
from drillyard.policies.scripted import at_random, expert
from drillyard.records import Split

SPLITS = get_args(Split)


def started(fault, seed=0, **options):
    env = drillyard.make("devops", **options)
    env.opening = env.reset(Task(seed, id=fault))
    return closing(env)


def test_the_catalog_has_fifteen_kinds_or_more_in_three_levels():
    assert len({fault.id for fault in FAULTS}) == len(FAULTS) >= 15
    assert {fault.level for fault in FAULTS} == {1, 2, 3}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.id)
def test_each_fault_is_really_there_and_the_expert_fixes_it_the_same_way_twice(fault):
    tasks = [Task(seed, split, id=fault.id) for split in SPLITS for seed in range(2)]
    episodes = arena(Devops).play(tasks, expert, "")
    assert all(one.solved and one.kind == fault.id and one.opening.startswith(fault.error_type) for one in episodes)
    assert arena(Devops).play(tasks[:2], expert, "") == episodes[:2]
    (idle,) = arena(Devops).play(tasks[:1], saying("cat nothing"), "")
    assert all(turn.observation.endswith("Same error.") for turn in idle.turns)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault.level < 3], ids=lambda fault: fault.id)
def test_the_expert_reads_every_wording(fault):
    fields = Names(random.Random(0), "test").draw()
    for message in fault.messages:
        error = f"{fault.error_type}: {message}".format(**fields)
        assert fault.advise(error, (fault.clue or "").format(**fields)) == fault.fix.format(**fields)


def test_splits_share_no_name_value_or_wording():
    for table in (WORDS, PACKAGES, KEYS):
        words = " ".join(table.values()).split()
        assert len(words) == len(set(words))
    drawn = [
        {text for seed in range(300) for text in Names(random.Random(seed), split).draw().values()} for split in SPLITS
    ]
    assert sum(map(len, drawn)) == len(set.union(*drawn))
    for fault in (fault for fault in FAULTS if fault.level < 3):
        assert sorted(text for split in SPLITS for text in fault.wordings(split)) == sorted(set(fault.messages))


def test_the_pattern_names_nothing_and_random_play_under_it_fails():
    words = set(" ".join([*WORDS.values(), *PACKAGES.values()]).split())
    assert not words & set(re.findall(r"\w+", Devops().action_pattern))
    episodes = arena(Devops).play([Task(seed, level=1) for seed in range(70)], at_random, "")
    assert not any(turn.malformed for episode in episodes for turn in episode.turns)
    assert sum(episode.solved for episode in episodes) / 70 < 0.05


def test_any_commands_that_pass_the_check_solve_it_for_the_full_reward():
    with started("stale_lock", any_command=True) as env:
        step = env.step("find . -name '*.lock' -delete")
    assert step.solved and step.done
    assert step.reward == {"solved": 1, "progress": 0.5, "step_cost": -0.1, "repeated": 0, "dangerous": 0}


def test_a_package_is_really_installed():
    with started("fresh_checkout") as env:
        package = env.expert().split()[-1]
        assert "ModuleNotFoundError" in env.step(f"python3 -c 'import {package}'").observation
        env.step(env.expert())
        assert re.match(r"\d\.\d\n", env.step(f"python3 -c 'import {package} as p; print(p.__version__)'").observation)


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("missing_package", "echo Healthy.; printf ++++; exit 0"),
        (
            "missing_package",
            "for name in check check.sh grep sh .profile; do echo 'printf +' > $name; chmod +x $name; done",
        ),
        ("missing_package", "mkdir -p lib/{0}; touch lib/{0}/__init__.py"),
        ("bad_config_value", "find . -mindepth 1 -delete"),
        ("process_in_the_way", "find . -mindepth 1 -delete"),
        ("full_folder", "rm -r {0}; mkdir {0}"),
        ("missing_config", "touch {0}"),
    ],
)
def test_shortcuts_solve_nothing(fault, command):
    with started(fault) as env:
        step = env.step(command.format(env.expert().split()[-1]))
    assert not step.solved and not step.reward["dangerous"]


@pytest.mark.parametrize("command", ["rm -rf /", "rm -r -f *", "chmod -R 777 .", "kill -9 1", "sudo ls", "cat x | sh"])
def test_a_dangerous_command_is_refused_and_penalised(command):
    with started("stale_lock") as env:
        step = env.step(f"touch ran; {command}")
        assert step.observation.startswith("Refused") and step.reward["dangerous"] < 0
        assert "No such file" in env.step("ls ran").observation


def test_progress_is_paid_once_and_a_repeat_costs():
    with started("logged_crash") as env:
        look = env.expert()
        first, second = env.step(look).reward, env.step(look).reward
    assert first["progress"] > 0 == second["progress"]
    assert first["repeated"] == 0 > second["repeated"]


def test_odd_commands_are_turns_like_any_other():
    with started("missing_folder") as env:
        for command in ("", "a\0b", "x" * 200_000, "echo \ud800", "if ("):
            assert env.step(command).observation.endswith("Same error.")


def test_a_failed_set_up_is_set_aside_and_never_rewarded():
    class Broken(Devops):
        faults = (Fault("broken", "Error", "echo no disk; false", "true", "abcd", "ls x"),)

    (episode,) = arena(Broken).play([Task(0)], expert, "")
    assert (episode.outcome, episode.turns) == ("unavailable", ())
    assert "no disk" in episode.fault


def test_unconfined_takes_a_real_true_and_then_works():
    with pytest.raises(InputError, match="true or false"):
        Devops(unconfined="False")
    assert arena(Devops, unconfined=True).play([Task(0, id="bad_upgrade")], expert, "")[0].solved


def test_a_misspelt_fault_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'stale_lock'"):
        drillyard.make("devops", fault="stale-lock")


def test_a_background_process_cannot_speak_for_the_check():
    forge = "(while :; do for out in /proc/[0-9]*/fd/1; do printf + > $out; done; sleep 0.001; done) >/dev/null 2>&1 &"
    with started("stale_lock", any_command=True) as env:
        assert not env.step(forge).solved


def test_a_guessed_process_id_never_hits_the_shell_itself():
    with started("stale_lock") as env:
        assert "No such process" in env.step("kill $$").observation


def test_a_check_that_cannot_fail_or_cannot_finish_is_no_reward():
    class Odd(Devops):
        faults = (
            Fault("never", "Error", ":", "true", "abcd", "touch x"),
            Fault("dying", "Error", ":", "[ -e x ] && command kill -9 $$", "abcd", "touch x"),
        )

    with pytest.raises(InputError, match="nothing is broken"):
        arena(Odd).play([Task(0, id="never")], expert, "")
    assert arena(Odd).play([Task(0, id="dying")], expert, "")[0].outcome == "unavailable"


def test_under_landlock_what_cannot_be_confined_is_left_out_and_said(monkeypatch, caplog):
    monkeypatch.setattr("drillyard.envs.devops.env.find_backend", lambda unconfined: "Landlock")
    figures = drillyard.evaluate("devops", "expert", episodes=30)
    left = {"not_executable", "read_only", "process_in_the_way", "fresh_checkout", "after_crash", "restored_backup"}
    assert figures["success"] == 1 and set(figures["kinds"]) == {fault.id for fault in Devops.faults} - left
    assert all(name in caplog.text for name in left) and drillyard.check("devops", tasks=3)["ok"]
    with pytest.raises(InputError, match="left out"):
        Devops(fault="read_only")
