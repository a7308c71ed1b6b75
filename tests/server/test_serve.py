import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from servers import mock, serving
from toys import Echo
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import drillyard
from drillyard import DrillyardError, InputError, Task, Unavailable

TOKEN = "a-long-enough-secret"


@pytest.fixture(scope="module")
def detective():
    with serving("detective", "-e", "turns=3") as url:
        yield url


def socket(url, **options):
    return connect(f"ws{url[4:]}/ws", proxy=None, **options)


def ask(connection, kind, **data):
    connection.send(json.dumps({"type": kind, "data": data}))
    return json.loads(connection.recv(30))["data"]


def test_64_clients_at_once_each_have_their_own_episode(detective):
    action = "ACTION: request_evidence | ITEM: keycard_log"
    with ExitStack() as stack, ThreadPoolExecutor(64) as pool:
        clients = [stack.enter_context(socket(detective)) for _ in range(64)]
        openings = list(pool.map(lambda seed: ask(clients[seed], "reset", seed=seed, level=2), range(64)))
        steps = list(pool.map(lambda client: ask(client, "step", text=action), clients))
        states = [ask(client, "state") for client in clients]
    assert len({state["episode_id"] for state in states}) == 64 and {state["step_count"] for state in states} == {1}
    for seed, (opening, step) in enumerate(zip(openings, steps, strict=True)):
        env = drillyard.make("detective")
        assert opening["observation"]["text"] == env.reset(Task(seed, level=2))
        assert step["observation"]["text"] == env._case.evidence["keycard_log"]
        assert '"culprit"' not in json.dumps(step)


def test_a_url_plays_as_the_environment_itself(detective):
    for policy in ("random", lambda messages: "nonsense"):
        local = drillyard.evaluate("detective", policy, episodes=12, level=0, env_options={"turns": 3})
        remote = drillyard.evaluate(detective, policy, episodes=12)
        assert local == remote


def test_bad_messages_get_errors_and_the_episode_goes_on(detective):
    with socket(detective) as client:
        assert ask(client, "step", text="x")["code"] == "SESSION_ERROR"
        assert ask(client, "reset", level=9)["code"] == "VALIDATION_ERROR"
        ask(client, "reset")
        assert (ask(client, "dance")["code"], ask(client, "step")["code"]) == ("UNKNOWN_TYPE", "VALIDATION_ERROR")
        client.send("[" * 100_000)
        assert json.loads(client.recv())["data"]["code"] == "INVALID_JSON"
        assert ask(client, "step", text="ACTION: accuse | TARGET: Suspect_A")["done"]


def test_plain_http_keeps_no_episode(detective):
    assert httpx2.get(f"{detective}/health").json() == {"status": "healthy"}
    assert "Suspects" in httpx2.post(f"{detective}/reset").json()["observation"]["text"]
    step = {"seed": 0, "action": {"text": "ACTION: accuse | TARGET: Suspect_A"}}
    assert [httpx2.post(f"{detective}/step", json=step).json()["reward"] for _ in range(2)] == [0.5, 0.5]


def test_web_pages_are_refused(detective):
    for headers in ({"Origin": "http://page.invalid"}, {"Origin": "null"}, {"Host": "page.invalid"}):
        assert httpx2.post(f"{detective}/reset", headers=headers).status_code == 403
    with pytest.raises(InvalidStatus, match="403"), socket(detective, origin="http://page.invalid"):
        pass


def test_limits_and_the_token(monkeypatch):
    with pytest.raises(InputError, match="DRILLYARD_TOKEN"):
        drillyard.serve(Echo, host="203.0.113.1")
    limits = ["--max-episodes=2", "--idle-timeout=2", "--max-request-bytes=200"]
    with serving("toys:Echo", *limits, DRILLYARD_TOKEN=TOKEN) as url:
        with pytest.raises(DrillyardError, match="Set DRILLYARD_TOKEN"):
            drillyard.make(url)
        monkeypatch.setenv("DRILLYARD_TOKEN", TOKEN)
        assert drillyard.evaluate(url, lambda chat: chat[-1]["content"], episodes=5)["success"] == 1
        key = {"Authorization": f"Bearer {TOKEN}"}
        assert httpx2.post(f"{url}/reset", headers=key, content=" " * 201).status_code == 413
        with ExitStack() as stack:
            idle, wordy, extra = (stack.enter_context(socket(url, additional_headers=key)) for _ in range(3))
            assert json.loads(extra.recv(30))["data"]["code"] == "CAPACITY_REACHED"
            with pytest.raises(ConnectionClosed, match="1009"):
                ask(wordy, "step", text="x" * 201)
            assert "idle" in json.loads(idle.recv(30))["data"]["message"]


def test_training_over_the_network_equals_training_here(quick, tmp_path):
    with serving("toys:Echo") as url:
        remote = drillyard.train(url, **quick)
    local = drillyard.train(Echo, **quick | {"out": tmp_path / "local", "warm_start": 0})
    assert (remote["training"], remote["after"]["reward"]) == (local["training"], local["after"]["reward"])
    with pytest.raises(Unavailable, match="cannot be reached"):
        drillyard.make(url)


def test_code_also_speaks_the_arena_protocol():
    with serving("code") as url:
        assert httpx2.post(f"{url}/step", json={"proposed_fix": "x"}).status_code == 409
        assert "Unknown task" in httpx2.post(f"{url}/reset", json={"task_id": "easy-0"}).text
        opening = httpx2.post(f"{url}/reset", json={"task_id": "easy-1"}).json()
        assert opening["buggy_code"] == opening["observation"]["buggy_code"] and opening["previous_attempts"] == []
        assert drillyard.make(url).defaults["max_new_tokens"] == 512
        assert opening["error_log"] and "/5" in opening["test_results"]
        fixes = ["pass", "def sum_of_squares(xs): return sum(x * x for x in xs)"]
        first, second = (httpx2.post(f"{url}/step", json={"proposed_fix": fix}).json() for fix in fixes)
        assert (first["done"], second["done"], second["info"]["solved"]) == (False, True, True)
        assert second["reward"] > 1 and second["observation"]["previous_attempts"] == fixes


@pytest.mark.parametrize("wrap", [dict, lambda fields: {"observation": fields}])
def test_an_arena_server_is_an_environment(wrap):
    def answer(path, body):
        if path == "/reset":
            known = body["task_id"] in [f"easy-{number}" for number in range(1, 7)]
            return wrap({"buggy_code": body["task_id"] if known else "easy-1", "error_log": "boom"})
        return body and {"observation": {"test_results": "1/1"}, "reward": reward, "done": True, "info": {"ok": True}}

    with mock(lambda path, body: None if "hard" in str(body) or "medium" in str(body) else answer(path, body)) as (
        url,
        _,
    ):
        reward = 0.5
        figures = drillyard.evaluate(url, "random", episodes=4, env_options={"solved": "ok"})
        assert (figures["success"], figures["reward"], figures["tasks"]) == (1, 0.5, 2)
        trained = drillyard.evaluate(url, "random", episodes=4, split="train")
        assert (trained["success"], trained["tasks"]) == (None, 4)
        with pytest.raises(InputError, match="--parallel 1"):
            drillyard.evaluate(url, "random", episodes=2, parallel=2)
        reward = "much"
        with pytest.raises(DrillyardError, match="protocol does not allow"):
            drillyard.evaluate(url, "random", episodes=2)
