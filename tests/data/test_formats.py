"""The same conversations give the same token ids from every format, layout and ordinary variant."""

import csv
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import tokenizer
from toys import write_rows

from drillyard import InputError
from drillyard.data import files
from drillyard.data.conversations import read_corpus
from drillyard.data.sources import find_sources
from drillyard.learners.examples import Examples
from drillyard.model.agents import add_tokens
from drillyard.model.chat import Chat
from drillyard.options import SftOptions

PAIRS = [("007", "NA"), ("2024-01-01", "1.50"), ("null", "true"), ('a, "b"; c\td', " x\r\ny\n"), ("é\u2028ü", "=1+1")]
ROWS = [{"agent": "ops", "instruction": asked, "response": answer} for asked, answer in PAIRS]
WORDS = tokenizer()
CHAT = Chat(WORDS, 2048, add_tokens(WORDS, {}, ["ops"], "<|agent:", "|>"))


def read(path, agent=None, **columns):
    return read_corpus(find_sources(str(path), None, None), columns, agent)


def ids(path, **columns):
    return [row.pieces for row in Examples(read(path, **columns), CHAT, SftOptions(held_out=0)).splits["train"]]


def table(rows, separator=",", ending="\n", **dialect):
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, **dialect)
    writer.writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows, ending="\n", **settings):
    return "".join(json.dumps(row, **settings) + ending for row in rows)


def chats(key="messages", role="role", content="content", user="user", assistant="assistant", cell=lambda chat: chat):
    turns = ([{role: user, content: asked}, {role: assistant, content: answer}] for asked, answer in PAIRS)
    return [{"agent": "ops", key: cell(chat)} for chat in turns]


def renamed(*names):
    return [dict(zip(names, row.values(), strict=True)) for row in ROWS]


VARIANTS = {
    "bom-crlf.jsonl": "\ufeff" + lines(ROWS, "\r\n", ensure_ascii=False),
    "blank-lines.JSONL": "\n" + lines(ROWS, "\n \n") + "{}",
    "joined.jsonl": lines(ROWS[:2]) + "\ufeff" + lines(ROWS[2:]),
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "lines.json": lines(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "bare-values.jsonl": lines(ROWS).replace('"1.50"', "1.50").replace('"true"', "true"),
    "upper.jsonl": lines(renamed("Agent", " INSTRUCTION", "Response ")),
    "output.jsonl": lines(row | {"input": ""} for row in renamed("agent", "instruction", "output")),
    "completion.jsonl": lines(renamed("agent", "prompt", "completion")),
    "messages.jsonl": lines(chats()),
    "parts.jsonl": lines(chats(cell=lambda c: [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c])),
    "sharegpt.json": json.dumps(chats("conversations", "from", "value", "Human", "GPT")),
    "trl.jsonl": lines({"agent": "ops", "prompt": r["messages"][:1], "completion": r["messages"][1:]} for r in chats()),
    "plain.csv": table(ROWS),
    "excel.csv": "\ufeff" + table(ROWS, ";", "\r\n"),
    "hinted.csv": "sep=;\n" + table(ROWS, ";"),
    "titled.csv": "My agents, 2024\n\n,,\n" + table(renamed("Agent", "Instruction", "Response")) + ",,\n\n",
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "indexed.csv": table([{"": number} | row | {" ": ""} for number, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
    "joined-marks.csv": "\ufeff" + table(ROWS[:2]) + "\ufeff" + table(ROWS[2:], quoting=csv.QUOTE_ALL),
    "long-title.csv": "Title\n" * 20 + table(ROWS),
    "inches.csv": 'Our 5" disks\n' + table(ROWS),
    "tabs.csv": table(ROWS, "\t"),
    "plain.tsv": table(ROWS, "\t"),
    "pandas.csv": table(
        [{"agent": "ops", "prompt": r["messages"][:1], "completion": r["messages"][1:]} for r in chats()]
    ),
    "named-wrapper.json": json.dumps({"conversations": chats()}),
    "messages.csv": table(chats(cell=json.dumps)),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    pieces = ids(write_rows(tmp_path_factory.mktemp("clean") / "rows.jsonl", ROWS))
    texts = [f"<|bos|><|start|>user\n<|agent:ops|>{a}<|end|>\n<|start|>assistant\n{b}<|end|>" for a, b in PAIRS]
    assert [CHAT.decode(list(row[0][0])) for row in pieces] == texts
    return pieces


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_ids(name, clean, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name].encode())
    assert ids(tmp_path / name) == clean


@pytest.mark.parametrize("rows", [ROWS, chats()])
def test_parquet_gives_the_same_ids(rows, clean, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert ids(tmp_path / "rows.parquet") == clean


def test_columns_can_be_mapped(clean, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(("Title\n" + table(renamed("Who", "Q", "text"), ";")).encode())
    assert ids(path, Agent="who", prompt="Q", completion="text") == clean
    with pytest.raises(InputError, match=r"Unknown column 'whoo'. Did you mean 'who'"):
        read(path, Agent="whoo", prompt="Q", completion="text")
    with pytest.raises(InputError, match=r"Unknown field 'q'.*FIELD=COLUMN"):
        read(path, q="prompt")


TEXTS = st.text(st.sampled_from("ab0 ,;|\t\n\r\"'\\{}[]é"), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table_and_json(tmp_path_factory, pairs, separator):
    rows, folder = [{"prompt": a, "completion": b} for a, b in pairs], tmp_path_factory.mktemp("any")
    for name, text in {"rows.csv": table(rows, separator, "\r\n"), "rows.json": json.dumps(rows, indent=1)}.items():
        (folder / name).write_bytes(text.encode())
        assert [tuple(message["content"] for message in row.messages) for row in read(folder / name).rows] == pairs


GOOD = '{"prompt": "a", "completion": "b"}\n'
DEEP = "[" * 100 + "]" * 100


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.csv", "", "a.csv has no rows"),
        ("a.jsonl", GOOD + "\n" + GOOD[:-5] + "\n" + GOOD, "a.jsonl, line 3: this row is not valid JSON"),
        ("a.jsonl", GOOD + "7\n", "line 2: a row must be an object"),
        ("a.jsonl", GOOD + '{"prompt": "a"}', "line 2: the fields prompt hold no conversation"),
        ("a.jsonl", GOOD + '{"prompt": {"a": 1}, "completion": "b"}', "line 2: prompt must be text"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: this row is nested too deeply"),
        ("a.json", "[\n" + GOOD + ",\n" + GOOD, "ends before its array does"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b", "completion": "c"}', "differ only in case"),
        ("a.jsonl", '{"prompt": "a", "response": "b", "output": "c"}', "both response and output"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "message 1 has the role 'robot'"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "message 1 needs a role and content"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "a tool call needs a name"),
        ("a.csv", "question,answer\na,b\n", "line 2: the fields question, answer hold no conversation.*--columns"),
        ("a.csv", "agnet,prompt,completion\nx,a,b\n", "is the column 'agnet' meant as 'agent'"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 cells under 2 columns"),
        ("a.csv", 'Title\nprompt,completion\na,b\n"c,d\ne,f\n', "line 4: unexpected end of data"),
        ("a.csv", "prompt,Prompt,completion\na,b,c\n", "names a column twice"),
        ("a.csv", "agent,prompt,completion\nops,a,b\nOps,c,d\n", "line 3: is the agent 'Ops' the same as 'ops'"),
        ("a.csv", "agent,prompt,completion\nops,a,b\n,c,d\n", "line 3: this row names no agent"),
        ("a.csv", "prompt,completion\na,\udce9\n", "line 2: this is not UTF-8"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "rows under train and test"),
        ("a.csv", "text,completion\na,b\n", "--columns prompt=text"),
        ("a.csv", "Title\n" * 21 + "prompt,completion\na,b\n", "line 22: .* 20 lines at most"),
        ("a.csv", "word,meaning\ncat,a pet\ntext,words\ndog,a pet\n", "line 3: is this the header"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b", "completion": "c"}', "line 1: .* the key 'prompt' twice"),
        ("a.json", '{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "orient='records'"),
        ("a.json", '{"prompt": ["a", "b"], "completion": ["c", "d"]}', "saved by column"),
        ("a.csv", "prompt,completion,tools\na,b," + "[" * 100_000, "line 2: this row is nested too deeply"),
        (
            "a.jsonl",
            lines([{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "[" * 10**5}}]}]),
            "a tool call that cannot be read",
        ),
        ("a.jsonl", GOOD[:-2] + ', "tools": [{"name": "f", "parameters": {"a": ' + DEEP + "}}]}", "over 100 levels"),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": {"a": ' + DEEP + "}}}]}",
            "over 100 levels",
        ),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "", "Save it as one of"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ('city,land\n"Paris\n1",France\nOslo,Norway\n', {"city": "Paris\n1", "land": "France"}),
        ("Cities, 2024\n\ncity,land\nOslo,Norway\n", {"city": "Oslo", "land": "Norway"}),
        ("Saved,today,\n,,\ncity,land,n\nOslo,Norway,1\n", {"city": "Oslo", "land": "Norway", "n": "1"}),
        ("city,land\n\nOslo,Norway\nRome,Italy\n", {"city": "Oslo", "land": "Norway"}),
        ('text\n"a\ninput, output\nb"\nc\n', {"text": "a\ninput, output\nb"}),
    ],
)
def test_neither_a_title_nor_a_row_is_taken_for_the_header(text, first, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert next(files.read_rows(tmp_path / "a.csv", "a", {"text", "input", "output"})).values == first


def test_empty_rows_are_skipped_for_every_reader(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"a": " ", "b": None}, {"a": 0}, {"a": float("nan")}])
    assert [row.values for row in files.read_rows(path, "a", ())] == [{"a": "0"}]


def test_a_link_back_to_a_folder_repeats_no_rows(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(read(tmp_path).rows) == len(ROWS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([["a" * 1000] * 101], "unpacks to over"),
        ([pyarrow.array(["a" * 1000] * 101).dictionary_encode()], "unpacks to over"),
        ([[None] * 1001], "unpacks to over"),
        ([["a"], ["b"]], "names a column twice"),
        ([pyarrow.array([2**62], pyarrow.timestamp("ms"))], "a date or text that cannot be read"),
        ([pyarrow.array([b"\xff"]).view(pyarrow.string())], "a date or text that cannot be read"),
    ],
)
def test_bad_parquet_is_named(columns, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "UNPACKED", 100_000)
    monkeypatch.setattr(files, "MOST_VALUES", 1000)
    pyarrow.parquet.write_table(pyarrow.table(columns, names=["text"] * len(columns)), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.parquet")


def test_optional_fields_join_the_conversation_and_others_are_listed(tmp_path):
    row = {"system": "s", "instruction": "a", "input": "b", "output": "c", "id": 7, "text": "a b c", "note": ""}
    corpus = read(write_rows(tmp_path / "a.jsonl", [row]))
    assert [tuple(m.values()) for m in corpus.rows[0].messages] == [
        ("system", "s"),
        ("user", "a\n\nb"),
        ("assistant", "c"),
    ]
    assert list(corpus.ignored) == ["id", "text"]
