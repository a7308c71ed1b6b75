import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from tiny import load

from drillyard import InputError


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
        load(folder)
    assert not mark.exists()
    load(folder, trust_remote_code=True)
    assert mark.exists()


def behead(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight.clone() for name, weight in weights.items() if "lm_head" not in name}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (behead, "lacks the weights lm_head"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer"),
        (lambda folder: (folder / "adapter_config.json").touch(), "has no weights"),
        (lambda folder: [(folder / name).touch() for name in ("adapter_config.json", "adapter_model.bin")], "damaged"),
    ],
)
def test_a_damaged_folder_is_named(model, tmp_path, damage, message):
    damage(folder := shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_no_kernel_is_fetched_from_the_hub(model, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("It asked for kernels."))
    assert not load(model, lora_rank=2).model.use_kernels
