"""Through the real huggingface_hub client, against a Hub on loopback that the test makes."""

import base64
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from servers import mock
from toys import ROOT, Echo

import drillyard

TOKEN, PASSWORD = "hf_plantedPlantedPlanted0123456789", "planted-password"


@contextmanager
def hub(role="write", existing=None):
    """`existing` is what is known of a repository that is there already."""
    state = SimpleNamespace(files={}, blobs={}, created=None, message=None)

    def answer(path, body):
        if path == "/api/whoami-v2":
            return {"name": "ada", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": role}}}
        if path == "/api/repos/create":
            state.created = body
            return {"url": f"{url}/ada/model"}
        if path == "/api/validate-yaml":
            return {}
        if "/preupload/" in path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith("safetensors") else "regular" for file in body["files"]
            }
            return {
                "files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            }
        if path.endswith("/objects/batch"):
            asked = body if "objects" in body else json.loads(body["bytes"])
            return {
                "objects": [
                    each | {"actions": {"upload": {"href": f"{url}/blob/{each['oid']}"}}} for each in asked["objects"]
                ]
            }
        if path.startswith("/blob/"):
            state.blobs[path[6:]] = body["bytes"]
            return {}
        if "/commit/" in path:
            header, *files = (json.loads(line)["value"] for line in body["bytes"].splitlines())
            state.deleted, files = (
                [each["path"] for each in files if len(each) == 1],
                [each for each in files if len(each) > 1],
            )
            state.message = header["summary"]
            state.files = {
                each["path"]: state.blobs[each["oid"]] if "oid" in each else base64.b64decode(each["content"])
                for each in files
            }
            return {"commitUrl": f"{url}/ada/model/commit/1", "commitOid": "1"}
        if "/tree/" in path:
            return [{"type": "file", "path": "adapter_config.json", "size": 1, "oid": "1"}]
        if state.created and not existing:
            return {"id": "ada/model", "private": True}
        return (existing and {"id": "ada/model"} | existing) or (404, {}, ("X-Error-Code", "RepoNotFound"))

    with mock(answer) as (url, posts):
        state.url, state.posts = url, posts
        yield state


def command(state, home, *arguments, token=TOKEN):
    """In a process of its own, since the client reads its address on import."""
    variables = {"HF_ENDPOINT": state.url, "HF_TOKEN": token, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
    variables = os.environ | variables | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(
        [sys.executable, "-m", "drillyard", *map(str, arguments)], env=variables, capture_output=True, text=True
    )


def test_training_pushes_in_private_and_no_secret_path_or_transcript_goes_along(model, tmp_path):
    secrets = [f"-e=api_key={TOKEN}", f"--store=sqlite:///{tmp_path}/store.db?password={PASSWORD}"]
    with hub() as state:
        ended = command(
            state,
            tmp_path,
            "train",
            "toys:Echo",
            f"--model={model}",
            "--smoke",
            f"--out={tmp_path}/run",
            "--push=model",
            *secrets,
        )
    assert ended.returncode == 0 and "Uploaded to" in ended.stdout, ended.stderr
    assert state.created["organization"] == "ada" and (
        state.created.get("private") or state.created["visibility"] == "private"
    )
    assert {post["key"] for post in state.posts} <= {f"Bearer {TOKEN}", None}
    assert state.files["adapter_model.safetensors"] == (tmp_path / "run/adapter/adapter_model.safetensors").read_bytes()
    assert {"README.md", "tokenizer.json", "adapter_config.json", "manner.json"} < state.files.keys()
    assert b'snapshot_download("ada/model")' in state.files["README.md"]
    kept = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    sent = b"".join(state.files.values())
    assert not [word for word in (TOKEN, PASSWORD) if word.encode() in kept + sent]
    assert not [word for word in (str(tmp_path.parent), str(ROOT), model, "Right.") if word.encode() in sent]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return drillyard.train(Echo, model=model, smoke=True, out=tmp_path_factory.mktemp("runs") / "run")["run"]


def test_a_dry_run_lists_the_files_and_a_message_reaches_the_commit(run, tmp_path):
    listed = drillyard.push(run, "ada/model", dry_run=True, format="merged")["files"]
    with hub(existing={"private": False}) as state:
        assert (
            command(
                state, tmp_path, "push", run, "ada/model", "--format=merged", "--public", "--message=Second try"
            ).returncode
            == 0
        )
    assert {name: len(content) for name, content in state.files.items()} == listed and state.message == "Second try"
    assert state.deleted == ["adapter_config.json"]


@pytest.mark.parametrize(
    ("server", "repo", "token", "message"),
    [
        ({}, "ada/model", "", "hf auth login"),
        ({"role": "read"}, "ada/model", TOKEN, "can only read"),
        ({}, "bob/model", TOKEN, "cannot write to bob"),
        ({}, "a/b/c", TOKEN, "no name for a repository"),
        ({"existing": {"private": False}}, "ada/model", TOKEN, "exists and is public"),
    ],
)
def test_the_login_is_checked_before_training(server, repo, token, message, tmp_path):
    with hub(**server) as state:
        ended = command(state, tmp_path, "train", "toys:Echo", "--model=/no/model", f"--push={repo}", token=token)
    assert (ended.returncode, state.created) == (2, None) and message in ended.stderr
