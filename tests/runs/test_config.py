import tomllib

import pytest

from drillyard import InputError
from drillyard.runs import config


def test_secrets_and_objects_are_withheld():
    own = {
        "api_key": "hunter2",
        "headers": [{"Authorization": "hunter2"}],
        "judge": print,
        "max_tokens": 5,
        "mode": "x",
    }
    text = config.dumps({"store": "postgresql://me:hunter2@host/db", "level": None, "env_options": own})
    assert "hunter2" not in text
    saved = tomllib.loads(text)
    assert set(config.withheld(saved)) == {"store", "env_options.api_key", "env_options.headers", "env_options.judge"}
    assert (saved["env_options"]["max_tokens"], saved["env_options"]["mode"]) == (5, "x")


def test_a_file_from_windows_reads_the_same(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfsteps = 3\r\n\r\n")
    assert config.read(tmp_path / "a.toml") == {"steps": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps = 3".encode("utf-16"), "Save it as UTF-8"),
        (b"\nsteps: 3", "line 2"),
        (b"a = " + b"[" * 9999, "not valid TOML"),
        (b"#" * 2**21, "over 1 MB"),
    ],
    ids=["utf-16", "yaml", "deep", "large"],
)
def test_an_unreadable_file_is_explained(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        config.read(tmp_path / "a.toml")
