import drillyard


def test_a_short_run_raises_held_out_success(tmp_path):
    sizes = {"warm_start": 8, "steps": 2, "tasks_per_step": 4, "group_size": 4, "eval_episodes": 42}
    report = drillyard.train("devops", level=1, split="validation", out=tmp_path, **sizes)
    assert report["gain"]["interval"][0] > 0
