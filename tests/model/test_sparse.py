import random

import pytest
import torch

from drillyard.model import attention
from drillyard.model.forest import Forest
from drillyard.model.plan import Plan


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("seed", range(3))
def test_decoding_attends_to_each_path_alone(dtype, tolerance, window, seed):
    rng, forest = random.Random(seed), Forest()
    stems = [forest.grow(rng.choices(range(2), k=rng.randint(1, 30))).path for _ in range(9)]
    branches = [forest.grow([2 + row] * rng.randint(1, 3), stem) for row, stem in enumerate(stems[2:])]
    plan = Plan(branches, torch.device("cpu"))
    torch.manual_seed(seed)
    query, key, value = torch.randn(plan.count, 6, 8), torch.randn(len(forest), 2, 8), torch.randn(len(forest), 2, 4)
    query[..., 0] = key[..., 0] = 16  # scores in the hundreds, as some models have
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    assert plan.decodes
    output = attention.forward(query, key, value, plan, window)

    paths = [branch.path[: depth + 1] for branch in branches for depth in range(branch.start, len(branch.path))]
    for own, found, path in zip(query.double(), output, paths, strict=True):
        keys, values = (
            rows[path[-window if window else 0 :]].double().repeat_interleave(3, 1) for rows in (key, value)
        )
        plain = ((keys * own).sum(2).softmax(0)[..., None] * values).sum(0)
        assert (found - plain).abs().max() < tolerance
