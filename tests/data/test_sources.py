import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from toys import write_rows

from drillyard import InputError
from drillyard.data.sources import find_sources


@pytest.mark.parametrize(
    "layout",
    [
        {"train.jsonl": ("train", None), "Test.csv": ("test", None), "dev.json": ("validation", None)},
        {"data/train-00000-of-00002.parquet": ("train", None), "data/test-00000-of-00001.parquet": ("test", None)},
        {"ops/a.jsonl": ("train", "ops"), "dev/a.jsonl": ("train", "dev"), "test/a.jsonl": ("train", "test")},
        {"ops/train.csv": ("train", "ops"), "ops/ops_test.csv": ("test", "ops"), "qa/latest.csv": ("train", "qa")},
        {"train/ops/a.csv": ("train", "ops"), "test/ops/a.csv": ("test", "ops")},
        {"dev.jsonl": ("train", None), "ops.jsonl": ("train", None), "test.jsonl": ("test", None)},
        {"train.csv": ("train", None), "test/a.csv": ("test", None), "testset.csv": ("test", None)},
        {"x_train_v2.csv": ("train", None), "x_test_v2.csv": ("test", None), "test.jsonl.gz": (None, None)},
        {"unit_test_writer.csv": ("train", None)},
    ],
)
def test_a_folder_names_splits_and_agents(layout, tmp_path):
    for name in [*layout, "README.md", "dataset_info.json", ".cache/a.json", "__MACOSX/a.csv"]:
        write_rows(tmp_path / name, [])
    found = find_sources(str(tmp_path), None, None)
    assert {str(source.path.relative_to(tmp_path)): (source.split, source.agent) for source in found} == layout


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(InputError, match="has no file that ends in"):
        find_sources(str(tmp_path), None, None)
    with pytest.raises(InputError, match=r"data/rows\.jsonl does not exist"):
        find_sources("data/rows.jsonl", None, None)


FILES = {
    "main/train-00000-of-00001.jsonl": b'{"prompt": "007", "completion": "NA"}\n',
    "main/test-00000-of-00001.jsonl": b'{"prompt": "008", "completion": "NA"}\n',
    "other/train.jsonl": b"{}",
    "loader.py": b"raise SystemExit",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = FILES.get(path.removeprefix("/datasets/some/rows/resolve/main/"))
        if path.startswith("/api/datasets/some/rows/tree/"):
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in FILES]).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_data_set_comes_from_the_hub(model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}

        def sft(*arguments):
            command = ["sft", *arguments, "--dry-run", "--json", f"--model={model}", f"--cache-dir={tmp_path}/cache"]
            return subprocess.run(
                [sys.executable, "-m", "drillyard", *command], env=variables, capture_output=True, text=True
            )

        assert "nor a data set that you can see" in sft("some/thing").stderr
        assert "--files '*other/*'" in sft("some/rows").stderr
        report = json.loads(sft("some/rows", "--files=main/*").stdout)
        server.shutdown()
    assert "007" in report["example"]
    assert report["data"]["agents"]["all"]["test"] == 1
    assert (tmp_path / "cache" / "datasets--some--rows").is_dir()
