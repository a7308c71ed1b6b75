from dataclasses import replace

import pytest
from toys import Echo, arena

from drillyard import InputError, Task
from drillyard.policies.scripted import at_random
from drillyard.runs.store import Store, lasting_url


def test_episodes_come_back_whole_and_runs_keep_apart(tmp_path):
    episodes = arena(Echo).play([Task(seed, level=2) for seed in range(4)], at_random, "")
    episodes[0] = replace(episodes[0], opening="'); drop table episodes; -- \0 \ud800")
    mine, other = (Store(f"sqlite:///{tmp_path}/shared.db", run) for run in ("mine", "other"))
    for store in (mine, other):
        store.add("reward", 1, episodes)
        store.add("reward", 2, episodes[:1])
    mine.drop_after(1)
    assert (mine.get("reward", 1), mine.get("reward", 2), other.get("reward", 2)) == (episodes, [], episodes[:1])


@pytest.mark.parametrize(("url", "message"), [("episodes.db", "SQLAlchemy URL"), ("sqlite://", "in memory")])
def test_a_bad_url_is_explained(url, message):
    with pytest.raises(InputError, match=message):
        lasting_url(url)


def test_a_relative_database_is_found_again_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert lasting_url("sqlite:///a.db") == f"sqlite:///{tmp_path}/a.db"
