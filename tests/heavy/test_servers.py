"""Against other people's servers, on loopback. `.ci/full` puts `ollama` and `llama-server` on the path, and names the
Python that has `openenv` in OPENENV_PYTHON."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from servers import running, running_ollama, serving
from tiny import save_tiny
from toys import GUESS, write_rows

import drillyard
from drillyard import InputError

pytestmark = pytest.mark.usefixtures("own_reply_cache")
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its URL, and the GGUF file that it made of SmolLM2."""
    home = tmp_path_factory.mktemp("ollama")
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.safetensors", "*.json"], local_dir=home / "in"
    )
    (home / "Modelfile").write_text(
        f'FROM {home}/in\nTEMPLATE """{CHATML}"""\nPARAMETER stop <|im_end|>\nPARAMETER num_thread 1\n'
    )
    with running_ollama(home, smol=home) as url:
        yield url, max((home / ".ollama/models/blobs").iterdir(), key=lambda file: file.stat().st_size)


@pytest.fixture(scope="module", params=["ollama", "llama.cpp"])
def served(request, ollama):
    if request.param == "ollama":
        yield f"ollama:smol@{ollama[0]}"
        return
    settings = ["--port", "{port}", "-c", "1024", "-np", "2", "-t", "1", "--chat-template", "chatml"]
    with running(["llama-server", "-m", ollama[1], *settings], "/health") as url:
        yield f"openai:smol@{url}/v1"


def replies():
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(Path(os.environ["XDG_CACHE_HOME"], "drillyard/replies.db"))) as db,
    ):
        return dict(db.execute("SELECT * FROM replies"))
    return {}


def killed(arguments, when):
    with subprocess.Popen([sys.executable, "-m", "drillyard", *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not when():
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -9


def test_it_answers_and_sampling_explores(served):
    assert "Paris" in drillyard.load(served, max_new_tokens=16).reply("What is the capital of France?")["content"]
    speaker = drillyard.load(served, temperature=1, max_new_tokens=8)
    assert len({speaker.reply("Tell a story.")["content"] for _ in range(4)}) > 1


def test_a_long_prompt_is_never_cut(served):
    with pytest.raises(InputError, match="do not fit"):
        drillyard.load(served, context=512).reply("one two three " * 400)


def test_an_evaluation_is_killed_and_resumes(served, tmp_path):
    sizes = ["--episodes=12", "--temperature=1", "--max-new-tokens=6", f"--out={tmp_path}/run"]
    killed(["eval", GUESS, f"--policy={served}", *sizes], lambda: len(replies()) >= 10)
    before, figures = replies(), drillyard.resume(tmp_path / "run")
    assert before.items() < replies().items() and len(replies()) == round(figures["turns"] * 12)


def test_memory_training_is_killed_and_resumes(ollama, tmp_path):
    sizes = ["--steps=4", "--tasks-per-step=2", "--eval-episodes=2", "--warm-start=1", "--save-every=1", "--recall=1"]
    arguments = ["train", "devops", f"--model=ollama:smol@{ollama[0]}", "--level=1", "--max-new-tokens=12", *sizes]
    killed([*arguments, f"--out={tmp_path}/run"], (tmp_path / "run/checkpoints/step-000002.safetensors").exists)
    report = drillyard.resume(tmp_path / "run")
    assert (report["steps"], report["training"]["episodes"]) == (4, 8)
    assert len(json.loads((tmp_path / "run/memory.json").read_text())["memory"]["entries"]) >= 16


CLIENT = """
import sys
from openenv import GenericEnvClient

with GenericEnvClient(base_url=sys.argv[1]).sync() as env:
    assert env.reset(seed=3).observation["text"] == "Your guess?"
    guess, stride = 5, 2
    while not (result := env.step({"text": str(guess)})).done:
        guess, stride = guess + stride * (1 if result.observation["text"] == "Higher." else -1), 1
    assert result.reward == 1 and result.observation["solved"] and env.state()["step_count"] > 0
"""
SERVER = """
import random, sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

class Say(Action):
    word: str

class Heard(Observation):
    prompt: str

class Letters(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        return Heard(prompt=f"Say something {random.Random(seed).randrange(3)}")

    def step(self, action, **_):
        return Heard(prompt="Thanks", reward=sum(map(str.islower, action.word)) / 8, done=True)

    state = State()

app = create_fastapi_app(Letters, Say, Heard, max_concurrent_envs=int(sys.argv[2]))
uvicorn.run(app, port=int(sys.argv[1]))
"""


def test_openenvs_client_plays_our_server():
    with serving(GUESS) as url:
        subprocess.run([os.environ["OPENENV_PYTHON"], "-c", CLIENT, url], check=True)


@pytest.mark.parametrize("capacity", [1, 6])
def test_we_train_against_openenvs_server(capacity, quick, tmp_path):
    (tmp_path / "letters.py").write_text(SERVER)
    with running([os.environ["OPENENV_PYTHON"], tmp_path / "letters.py", "{port}", capacity], "/health") as url:
        assert drillyard.make(url).defaults["parallel"] == capacity
        report = drillyard.train(url, **quick | {"steps": 15})
    assert report["after"]["success"] is None and "unavailable" not in report["training"]["outcomes"]
    assert report["training"]["last_reward"] > report["training"]["first_reward"]


LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"rope_parameters": LLAMA3}), ("qwen2", {}), ("qwen3", {"head_dim": 32})]
)
def test_each_architectures_gguf_answers_as_its_run_does(family, changes, tmp_path):
    base = save_tiny(tmp_path / "base", family, hidden_size=64, **changes)
    rows = [
        {"agent": "ops", "system": 'Be {{ "brief" }}.', "prompt": f"Say {n}", "completion": f"It is {n}."}
        for n in range(40)
    ]
    drillyard.sft(
        write_rows(tmp_path / "rows.jsonl", rows), model=base, steps=60, learning_rate=0.01, out=tmp_path / "run"
    )
    drillyard.export(tmp_path / "run", format="ollama", dtype="float32", out=tmp_path / "out")

    def answers(model):
        speaker = drillyard.load(model, max_new_tokens=8, precision="float32")
        return [speaker.reply(f"Say {n}")["content"] for n in range(12)]

    with (
        running_ollama(tmp_path, tiny=tmp_path / "out") as url,
        running(["llama-server", "-m", tmp_path / "out/model.gguf", "--port", "{port}"], "/health") as other,
    ):
        assert answers(tmp_path / "run") == answers(f"ollama:tiny@{url}") == answers(f"openai:tiny@{other}")
