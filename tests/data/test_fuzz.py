"""Whatever a parser is given, it returns or raises InputError."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drillyard import InputError
from drillyard.data import files
from drillyard.data.conversations import read_corpus
from drillyard.data.rows import read_task_rows
from drillyard.data.sources import find_sources
from drillyard.envs.code.files import read_problems
from drillyard.options import Options, TrainOptions
from drillyard.runs import config
from drillyard.workflows.settings import settle

NAMES = "prompt completion messages role content user assistant system agent text data tool_calls instruction response "
NAMES += "conversations from value task_id code test_list input question answer"
names = st.sampled_from(NAMES.split())
leaves = st.none() | st.booleans() | st.integers() | st.floats() | names | st.text(max_size=5)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4))
rows = st.lists(st.dictionaries(names, values, max_size=4), max_size=3)
marks = st.sampled_from([*'{}[]:,;"\t\r\n\0 |\\1', "\ufeff", '"prompt":', "prompt,completion\n", "null", "\\ud800"])


def read_in_every_way(path):
    for read in (
        lambda: read_corpus(find_sources(str(path), None, None), {}, None),
        lambda: read_task_rows(Options(data=str(path)), prompts=True, validates=False),
        lambda: read_problems.__wrapped__(path, None, 0.1),
    ):
        with suppress(InputError):
            assert read()


@settings(max_examples=150)
@given(st.lists(marks | names, max_size=20).map("".join), st.sampled_from([".json", ".csv", ".parquet"]))
def test_any_text(tmp_path_factory, text, suffix):
    (path := tmp_path_factory.getbasetemp() / f"fuzz{suffix}").write_text(text, newline="")
    read_in_every_way(path)


@settings(max_examples=150)
@given(rows)
def test_any_rows(tmp_path_factory, rows):
    from toys import write_rows

    read_in_every_way(write_rows(tmp_path_factory.getbasetemp() / "fuzz.jsonl", rows))


@settings(max_examples=150)
@given(st.sampled_from(sorted(TrainOptions.model_fields)), values | st.text("0123456789-,=.e", max_size=12))
def test_any_value_of_an_option(name, value):
    with suppress(InputError):
        assert config.dumps(dict(settle(TrainOptions, {name: value})))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "[" * 10**6, "nested too deeply"),
        ("a.jsonl", '{"prompt":' * 10**5, "nested too deeply"),
        ("a.csv", None, "over 2 GB"),
    ],
    ids=["arrays", "objects", "size"],
)
def test_files_past_the_limits_are_refused(name, content, message, tmp_path):
    with (tmp_path / name).open("w") as file:
        file.write(content) if content else file.truncate(files.LARGEST + 1)
    with pytest.raises(InputError, match=message):
        list(files.read_rows(tmp_path / name, name, {"prompt"}))


def test_a_link_to_an_endless_device_is_refused(tmp_path):
    (tmp_path / "a.csv").symlink_to("/dev/zero")
    with pytest.raises(InputError, match="over 2 GB"):
        list(files.read_rows(tmp_path / "a.csv", "a.csv", {"prompt"}))


@pytest.mark.parametrize(("cell", "message"), [("[{[]: 1}]", "no test calls"), ("[" * 100_001, "100,000")], ids=len)
def test_a_code_task_with_a_bad_list_is_refused(cell, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"code,test_list\ndef f(): 1,{cell}\n")
    with pytest.raises(InputError, match=message):
        read_problems(tmp_path / "a.csv", None, 0.1)
