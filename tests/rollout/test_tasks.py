from collections import Counter

from drillyard import Episode, Task
from drillyard.records import Reply, Turn
from drillyard.rollout.tasks import Curriculum, draw_tasks


def played(level, solved, failed):
    return [Episode(Task(0, level=level), outcome=outcome) for outcome in ["failed"] * failed + ["solved"] * solved]


def test_tasks_are_distinct_even_across_splits_and_go_round_the_levels():
    tasks = [task for split in ("train", "validation", "test") for task in draw_tasks(300, split, [1, 2, 3], 0)]
    assert len({task.seed for task in tasks}) == 900
    assert Counter(task.level for task in tasks) == {1: 300, 2: 300, 3: 300}
    assert draw_tasks(5, "test", [1], 0) == draw_tasks(5, "test", [1], 0) != draw_tasks(5, "test", [1], 1)


def test_the_next_level_opens_on_a_full_window_of_the_newest_level():
    start = Curriculum([1, 2, 3], at=[0.8], window=50)
    assert start.after(played(1, 49, 0)).opened == start.after(played(1, 39, 11)).opened == 1
    second = start.after(played(1, 30, 60)).after(played(1, 10, 0))
    assert second.opened == 2
    assert second.after(played(1, 50, 0)).opened == 2
    assert second.after(played(2, 50, 0)).after(played(3, 50, 0)).opened == 3


def test_earlier_levels_stay_in_the_mix():
    tasks = Curriculum([1, 2, 3], [0.8], 50, opened=3).tasks(12, "s")
    assert Counter(task.level for task in tasks) == {1: 3, 2: 3, 3: 6}
    assert {task.split for task in tasks} == {"train"}


def test_promotion_by_reward_has_a_threshold_for_each_level():
    def earning(level, reward):
        return [Episode(Task(0, level=level), turns=(Turn(Reply(""), "", {"reward": reward}),), outcome="failed")] * 2

    second = Curriculum([1, 2, 3], [0.5, 2.0], 2, by_reward=True).after(earning(1, 0.6))
    assert (second.opened, second.after(earning(2, 1.9)).opened, second.after(earning(2, 2.0)).opened) == (2, 2, 3)
