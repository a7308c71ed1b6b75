from dataclasses import replace

import pytest
from toys import Echo, arena

from drillyard import InputError, Task
from drillyard.policies.scripted import at_random
from drillyard.runs.store import Store


def test_episodes_come_back_whole_and_runs_keep_apart(tmp_path):
    episodes = arena(Echo).play([Task(seed, level=2) for seed in range(4)], at_random, "")
    episodes[0] = replace(episodes[0], opening="'); drop table episodes; -- \0 \ud800")
    mine, other = (Store(f"sqlite:///{tmp_path}/shared.db", run) for run in ("mine", "other"))
    for store in (mine, other):
        store.add("reward", 1, episodes)
        store.add("reward", 2, episodes[:1])
    mine.drop_after(1)
    assert (mine.get("reward", 1), mine.get("reward", 2), other.get("reward", 2)) == (episodes, [], episodes[:1])


def test_info_that_json_cannot_hold_is_kept_as_text(tmp_path):
    (episode,) = arena(Echo).play([Task(0)], at_random, "")
    turn = replace(episode.turns[0], info={"set": {1}, "ratio": float("nan")})
    store = Store(f"sqlite:///{tmp_path}/episodes.db", "run")
    store.add("reward", 1, [replace(episode, turns=(turn,))])
    assert store.get("reward", 1)[0].turns[0].info == {"set": "{1}", "ratio": "NaN"}


def test_a_bad_url_is_explained():
    with pytest.raises(InputError, match="SQLAlchemy URL"):
        Store("episodes.db", "run")
