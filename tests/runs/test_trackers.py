import json
import os
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import role_rows, write_rows

import drillyard


@pytest.mark.parametrize("verb", ["fit", "sft", "train"])
def test_tensorboard_gets_the_metrics(verb, quick, tmp_path):
    out, common = quick["out"], {"tensorboard": True, "steps": 4, "out": quick["out"]}
    if verb == "fit":
        drillyard.fit(torch.nn.Linear(2, 2), (torch.eye(2), torch.arange(2)), **common)
    elif verb == "sft":
        drillyard.sft(write_rows(tmp_path / "rows.jsonl", role_rows()), model=quick["model"], log_every=1, **common)
    else:
        drillyard.train("toys:Echo", **quick | common, warm_start=0)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert {event.step: event.value for event in events.Scalars("grad_norm")} == pytest.approx(
        {line["step"]: line["grad_norm"] for line in lines}
    )
    assert any(tag.startswith("layer_norms/") for tag in events.Tags()["scalars"])


def test_weights_and_biases_gets_the_metrics(tmp_path):
    """Through the real client, which offline writes what it would send to a file."""
    code = (
        "import drillyard, torch\n"
        "data = torch.eye(2), torch.arange(2)\n"
        "print(drillyard.fit(torch.nn.Linear(2, 2), data, steps=3, out='run', wandb='trial')['loss'])"
    )
    variables = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, check=True)
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert done.stdout.strip() in record.read_bytes()
    assert b"trial" in record.read_bytes()
