import json
import threading
import time

import pytest
from servers import chat, mock
from toys import GUESS, Echo

import drillyard
from drillyard import DrillyardError, InputError
from drillyard.options import ReplyOptions
from drillyard.policies import served
from drillyard.policies.services import find_service

pytestmark = pytest.mark.usefixtures("own_reply_cache")
both = pytest.mark.parametrize("kind", ["ollama", "openai"])


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(served, "FIRST_PAUSE", 0)


def echo(messages):
    return messages[-1]["content"]


@both
def test_it_plays_with_every_setting_stated_and_pays_once(kind, tmp_path):
    (tmp_path / "model.safetensors").touch()
    listed = {"models": [{"name": "tiny:1b", "digest": "1"}], "data": [{"id": "tiny:1b", "root": str(tmp_path)}]}
    with mock(lambda path, body: chat(echo)(path, body) or listed) as (url, posts):
        options = {"policy": f"{kind}:tiny:1b@{url}", "episodes": 8, "temperature": 0.5, "level": 1}
        first = drillyard.evaluate(Echo, **options)
        assert first["success"] == 1 and drillyard.evaluate(Echo, **options) == first
        settings = [post.get("options", post) for post in posts]
        assert len({each["seed"] for each in settings}) == len(posts) == 8
        assert settings[0].items() >= {"temperature": 0.5, "top_p": 1, "top_k": 0, "min_p": 0}.items()
        assert posts[0]["model"] == "tiny:1b"
        assert kind == "openai" or (posts[0]["truncate"], posts[0]["shift"], settings[0]["num_ctx"]) == (0, 0, 4096)
        drillyard.evaluate(Echo, **options, reply_cache=False)
        assert len(posts) == 16


def test_new_weights_in_an_old_folder_miss_the_cache(tmp_path):
    listed, file = {"data": [{"id": "m", "root": str(tmp_path)}]}, tmp_path / "model.safetensors"
    with mock(lambda path, body: chat(lambda _: file.read_text())(path, body) or listed) as (url, _):
        for weights in "12":
            file.write_text(weights)
            assert drillyard.load(f"openai:m@{url}").reply("Hi")["content"] == weights


def test_new_weights_under_an_old_name_miss_the_cache():
    listed = {"models": [{"name": "m:latest", "digest": "1"}]}
    with mock(lambda path, body: chat(lambda _: listed["models"][0]["digest"])(path, body) or listed) as (url, _):
        for digest in "12":
            listed["models"][0]["digest"] = digest
            assert drillyard.load(f"ollama:m@{url}").reply("Hi")["content"] == digest


@both
def test_a_model_that_is_known_only_by_name_is_asked_anew_outside_its_run(kind, tmp_path):
    listed = {"models": [{"name": "m", "digest": "1", "remote_host": "elsewhere"}], "data": [{"id": "m", "root": "m"}]}
    with mock(lambda path, body: chat(lambda seen: echo(seen) * knows)(path, body) or listed) as (url, _):
        for knows in (0, 1):
            for out in (tmp_path / str(knows), None):
                assert drillyard.evaluate(Echo, f"{kind}:m@{url}", episodes=2, level=1, out=out)["success"] == knows


def test_requests_go_side_by_side():
    meeting = threading.Barrier(3, timeout=20)
    with mock(chat(lambda messages: (meeting.wait(), echo(messages))[1])) as (url, _):
        options = {"episodes": 3, "concurrency": 3, "level": 1, "reply_cache": False, "retries": 0}
        assert drillyard.evaluate(Echo, f"openai:m@{url}", **options)["success"] == 1


@both
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((503, b"busy"), "answered 503: busy"),
        ((429, b""), "answered 429"),
        ((200, b"<html>"), "did not answer in JSON"),
        ((200, {"error": "out of memory"}), "not a reply.*out of memory"),
        ((200, {"message": {"content": 7}, "choices": [{"message": {"content": None}}]}), "not a reply"),
        ((200, []), "not a reply"),
    ],
)
def test_a_fault_is_retried_and_then_stops_the_work(kind, fault, message):
    answers = iter([fault] * 5 + ["fine"])
    with mock(chat(lambda _: next(answers))) as (url, posts):
        speaker = drillyard.load(f"{kind}:m@{url}", retries=2)
        with pytest.raises(DrillyardError, match=message):
            speaker.reply("Hi")
        assert len(posts) == 3 and speaker.reply("Hi")["content"] == "fine"


def test_a_slow_server_and_one_that_is_down():
    with mock(chat(lambda _: time.sleep(1) or "late")) as (url, _):
        speaker = drillyard.load(f"openai:m@{url}", request_timeout=0.3, retries=0)
        with pytest.raises(DrillyardError, match=r"within 0\.3 seconds"):
            speaker.reply("Hi")
    with pytest.raises(DrillyardError, match="cannot be reached"):
        speaker.reply("Hi")


def test_an_unknown_model_is_not_retried():
    with mock(lambda *_: None) as (url, posts), pytest.raises(InputError, match="ollama pull m"):
        drillyard.evaluate(Echo, f"ollama:m@{url}", episodes=1)
    assert len(posts) == 1


@both
def test_old_turns_go_whole_and_the_task_never(kind):
    def holding(count):
        return chat(lambda messages: "0" if len(messages) <= count else (400, {"error": "exceeds the context length"}))

    with mock(holding(4)) as (url, posts):
        assert drillyard.evaluate(GUESS, f"{kind}:m@{url}", episodes=1)["dropped_turns"] == 2
        assert all(post["messages"][1]["content"] == "Your guess?" for post in posts)
    with mock(holding(1)) as (url, _), pytest.raises(InputError, match="do not fit"):
        drillyard.evaluate(GUESS, f"{kind}:m@{url}", episodes=1)


def test_a_key_is_sent_and_never_kept_or_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    answers = iter(["1"] * 2 + [(500, b"bad sk-very-secret")] * 99)
    with mock(chat(lambda _: next(answers))) as (url, posts), pytest.raises(DrillyardError, match="bad <key>"):
        drillyard.train(Echo, model=f"openai:m@{url}", out=tmp_path / "run")
    assert posts[0]["key"] == "Bearer sk-very-secret"
    assert not any(b"very-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_makers_key_goes_to_no_other_host(monkeypatch):
    def key(name):
        return find_service(name, ReplyOptions()).site.headers.get("Authorization")

    monkeypatch.setenv("OPENAI_API_KEY", "own")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert (key("openai:m"), key("openai:m@https://other.invalid/v1")) == ("Bearer own", None)
    monkeypatch.setenv("DRILLYARD_API_KEY", "theirs")
    assert key("openai:m@https://other.invalid/v1") == "Bearer theirs"
    for name in ("openai:m@https://me:pw@other.invalid", "openai:m@localhost:8080", "ollama:", "openai:m@ftp://x"):
        with pytest.raises(InputError):
            key(name)


def test_a_stopped_evaluation_resumes_without_paying_again(tmp_path):
    left = [5]

    def tiring(messages):
        left[0] -= 1
        return "1" if left[0] >= 0 else (500, b"")

    with mock(chat(tiring)) as (url, posts):
        options = {"episodes": 4, "temperature": 1, "retries": 0, "concurrency": 1}
        with pytest.raises(DrillyardError):
            drillyard.evaluate(GUESS, f"openai:m@{url}", out=tmp_path / "run", **options)
        time.sleep(0.2)  # a request may be under way
        paid, left[0] = len(posts), 99
        figures = drillyard.resume(tmp_path / "run")
        assert len(posts) - paid == figures["turns"] * 4 - 5
    assert json.loads((tmp_path / "run/report.json").read_text()) == figures


def test_it_can_be_another_player_but_not_have_its_weights_trained():
    with mock(chat(lambda _: "I was out.")) as (url, _):
        episode = drillyard.play("detective", "expert", player={"npc": f"ollama:m@{url}"})
    assert episode.asked[0]["reply"] == "I was out."
    with pytest.raises(InputError, match="--algorithm memory"):
        drillyard.train(Echo, model="ollama:m", algorithm="grpo")
