"""Every example in the README and the docs runs, with a tiny model and tiny sizes in place of the defaults."""

import io
import os
import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from servers import chat, mock
from toys import ROOT

import drillyard
from drillyard.cli.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drillyard, "sft", partial(drillyard.sft, model=model, steps=6), raising=False)
    monkeypatch.setattr(drillyard, "train", partial(drillyard.train, model=model, smoke=True), raising=False)
    monkeypatch.setattr(drillyard, "evaluate", partial(drillyard.evaluate, episodes=2), raising=False)
    shutil.copytree(ROOT / "examples", "examples")
    for language, text in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            file, content = Path(named[1]), text[named.end() :]
            assert not file.exists() or file.read_text() == content
            file.write_text(content)
        elif language == "python":
            exec(text, {})
        else:
            for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines()):
                assert program == "drillyard" or os.access(ROOT / program, os.X_OK)
                if program.endswith("drillyard"):
                    monkeypatch.setattr(sys, "stdin", io.StringIO("ls here\n" * (1 if "chat" in arguments else 50)))
                    assert main(arguments) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text())):
        file = page.parent / (target or page.name)
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub("[:,?]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["nim.py:Nim", "support.py:Support"])
def test_the_examples_with_players_run(name, model, tmp_path):
    report = drillyard.train(f"{ROOT}/examples/{name}", model=model, smoke=True, player_max_new_tokens=90, out=tmp_path)
    assert report["after"]["episodes"] == 3 and "unavailable" not in report["after"]["outcomes"]


def test_the_examples_are_short():
    assert all(len(file.read_text().splitlines()) < 80 for file in ROOT.glob("examples/*.py"))


def test_the_whole_path_from_a_served_teacher_to_an_export(model, tmp_path, monkeypatch, own_reply_cache):
    def teacher(messages):
        hints = [1 if message["content"] == "Higher." else -1 for message in messages[3::2]]
        return str(5 + sum(hint * size for hint, size in zip(hints, (2, 1, 1), strict=False)))

    monkeypatch.setattr(drillyard, "sft", partial(drillyard.sft, model=model, steps=3), raising=False)
    monkeypatch.setattr(drillyard, "train", partial(drillyard.train, smoke=True), raising=False)
    with mock(chat(teacher)) as (url, _):
        runpy.run_path(ROOT / "examples/distil.py")["distil"](f"ollama:large@{url}", tmp_path)
    assert "Guess my number" in (tmp_path / "ollama/Modelfile").read_text()
