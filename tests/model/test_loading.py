import json
import shutil

import pytest

from drillyard import InputError
from drillyard.model.loading import load_network
from drillyard.options import ModelOptions


def test_code_that_comes_with_a_model_runs_only_on_request(model, tmp_path):
    folder, mark = shutil.copytree(model, tmp_path / "model"), tmp_path / "ran"
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match="--trust-remote-code"):
        load_network(str(folder), ModelOptions())
    assert not mark.exists()
    load_network(str(folder), ModelOptions(trust_remote_code=True))
    assert mark.exists()


def test_cut_weights_are_named(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot be loaded"):
        load_network(str(folder), ModelOptions())
