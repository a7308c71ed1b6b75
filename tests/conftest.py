import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from tiny import load, save_tiny, stir

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if not os.environ.get("TEST_GPU"):  # the tests compare exactly, and several run at once
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny random model."""
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def own_reply_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def network(model):
    return stir(load(model, lora_rank=4))


@pytest.fixture
def computed(network, monkeypatch):
    """How many nodes each of a sampler's passes has."""
    plain, sizes = network.extend, []
    monkeypatch.setattr(network, "extend", lambda *given: sizes.append(len(hidden := plain(*given))) or hidden)
    return sizes


@pytest.fixture
def quick(model, tmp_path):
    """Options for a training run of a second or so, which learns alike on every processor."""
    sizes = {"steps": 4, "tasks_per_step": 3, "group_size": 4, "eval_episodes": 6, "max_new_tokens": 8}
    return sizes | {
        "model": model,
        "out": tmp_path / "run",
        "learning_rate": 1e-2,
        "lora_rank": 2,
        "precision": "float32",
    }
