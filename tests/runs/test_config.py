import tomllib

import pytest

from drillyard import InputError
from drillyard.cli.arguments import parse
from drillyard.options import TrainOptions
from drillyard.runs import config
from drillyard.workflows.settings import settle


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
        (b"a = " + b"[" * 9999, "over 50 levels"),
        (b"a = " + b"[" * 50 + b"]" * 50, "over 50 levels"),
        (b"a" + b""".a . 'b'."c\\"" """ * 50_000 + b"= 1", "over 50 levels"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
        (b"a = 0x" + b"f" * 5000, "not valid TOML"),
        (b"learning-rate = 1\nlearning_rate = 2", "'learning_rate' twice"),
        (b"steps = true", "takes a number"),
        (b"#" * 2**21, "over 1 MB"),
    ],
    ids=["utf-16", "yaml", "deep", "just-deep", "dotted", "long", "hexadecimal", "twice", "boolean", "large"],
)
def test_an_unreadable_file_is_explained(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        settle(TrainOptions, {"config": tmp_path / "a.toml"})


def test_letter_case_does_not_matter(tmp_path):
    (tmp_path / "a.toml").write_text('Steps = 3\nPRECISION = "Float32"\nDevice = "CPU"\nOut = "Runs"')
    options = settle(TrainOptions, {"config": tmp_path / "a.toml"})
    assert (options.steps, options.precision, options.device, options.out) == (3, "float32", "cpu", "Runs")


def test_a_keyword_on_the_command_line_has_the_same_limit():
    with pytest.raises(InputError, match="-e a is nested over 50"):
        parse(["train", "-e", "a={a" + ".a" * 50_000 + "=1}"])
