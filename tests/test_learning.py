"""Short runs on real weights. The long ones are in benchmarks/learning.py."""

from toys import role_rows, write_rows

import drillyard


def test_a_model_without_a_chat_template_learns_agents(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", role_rows())
    report = drillyard.sft(data, model="distilbert/distilgpt2", steps=6, batch_size=8, out=tmp_path / "run")
    assert all(report["change"]["agents"][agent]["loss"] < 0 for agent in ("ops", "coder"))
