import json
from typing import Literal

import pytest
from servers import mock
from toys import arena, write_rows

import drillyard
from drillyard import Action, Env, InputError, Step, Task, ToolCall
from drillyard.records import Reply
from drillyard.runs.folder import Run


class Shop(Env):
    malformed_reward = -1.0

    def reset(self, task):
        self.tools, self.calls = [self.price, self.buy, self.broken], 0
        return "Buy tea."

    def price(self, item: str, count: int = 1) -> dict:
        """What it costs."""
        return {"price": {"tea": 3}[item] * count}

    async def buy(self, item: Literal["tea", "soap"]):
        return Step("Bought.", {"sale": 1.0}, done=True, solved=item == "tea")

    def broken(self):
        raise RuntimeError("no till")

    def step(self, action):
        return Step("Use a tool.")

    def expert(self):
        self.calls += 1
        return calling(("price" if self.calls == 1 else "buy", {"item": "tea"}))


class Manual(Env):
    tools = ({"name": "wave", "parameters": {"type": "object", "required": ["hand"]}},)
    action_pattern = "bye"

    def reset(self, task):
        return "Wave."

    def step(self, action):
        return Step([{"role": "tool", "content": call.arguments["hand"]} for call in action.tool_calls], done=True)


def calling(*calls):
    return Action(tool_calls=[ToolCall(*call) for call in calls])


def first_turn(cls, reply):
    cls = type(cls.__name__, (cls,), {"max_turns": 1})
    return arena(cls).play([Task(0)], lambda views: [reply if isinstance(reply, Reply) else Reply.of(reply)], "")[0]


def test_functions_are_described_and_called_and_results_answer_their_calls():
    episode = first_turn(Shop, calling(("price", {"item": "tea", "count": 2}), ("buy", {"item": "tea"})))
    price = episode.tools[0]["function"]
    assert (price["name"], price["description"], price["parameters"]["required"]) == (
        "price",
        "What it costs.",
        ["item"],
    )
    *_, said, one, other = episode.messages()
    assert [call["id"] for call in said["tool_calls"]] == [one["tool_call_id"], other["tool_call_id"]]
    assert (one["role"], one["content"], other["content"]) == ("tool", '{"price": 6}', "Bought.")
    assert (episode.outcome, episode.rewards) == ("solved", {"sale": 1.0})


def test_calls_of_schemas_reach_step_whatever_the_pattern():
    assert first_turn(Manual, calling(("wave", {"hand": "left"}))).turns[0].observation[0]["content"] == "left"


@pytest.mark.parametrize(
    ("cls", "reply", "told"),
    [
        (Shop, calling(("prize", {})), "Did you mean 'price'"),
        (Shop, calling(("buy", {"item": "tea"}), ("price", {"item": 3})), "not of type 'string'"),
        (Shop, calling(("price", {"item": "tea", "colour": 1})), "'colour' was unexpected"),
        (Shop, Reply("<tool_call>{", flaw="no JSON"), "cannot be read: no JSON"),
        (Manual, calling(("wave", {})), "'hand' is a required property"),
    ],
)
def test_a_malformed_call_is_an_observation_and_nothing_is_run(cls, reply, told):
    episode = first_turn(cls, reply)
    assert episode.turns[0].malformed and not episode.solved and told in episode.messages()[-1]["content"]


def test_a_wrong_value_is_the_agents_to_read_and_another_error_is_a_bug():
    assert first_turn(Shop, calling(("price", {"item": "gin"}))).messages()[-1]["content"] == "KeyError: 'gin'"
    with pytest.raises(InputError, match=r"Shop\.broken raised RuntimeError: no till"):
        first_turn(Shop, calling(("broken", {})))


@pytest.mark.parametrize(
    ("tools", "message"),
    [("wave", "list of functions"), ([lambda: 1], "no name of its own"), ([{}], "needs a name"),
     ([Shop.price], "is a method"), (Manual.tools * 2, "same name")],
)  # fmt: skip
def test_wrong_tools_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        drillyard.evaluate(type("Wrong", (Manual,), {"tools": tools}), "random", episodes=1)


def test_an_expert_with_tools_is_imitated_and_its_calls_are_stored(quick):
    drillyard.train(Shop, **quick | {"warm_start": 2, "warm_episodes": 1, "steps": 0, "eval_episodes": 0})
    (episode,) = Run(quick["out"]).store().get("imitation", 1)
    assert episode.turns[1].reply.action.tool_calls == (ToolCall("buy", {"item": "tea"}),) and len(episode.tools) == 3


def test_sft_trains_on_calls_with_their_numbers_and_tools(model, tmp_path):
    episode = first_turn(Shop, calling(("price", {"item": "007", "count": 2})))
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": episode.messages(), "tools": episode.tools}])
    shown = drillyard.sft(data, model=model, dry_run=True)["example"]
    assert '⟦<tool_call>{"name": "price", "arguments": {"item": "007", "count": 2}}</tool_call><|end|>⟧' in shown
    assert '"default": 1' in shown


@pytest.mark.parametrize("kind", ["ollama", "openai"])
def test_tools_reasoning_and_calls_go_both_ways_with_a_server(kind, own_reply_cache, model):
    def answer(path, body):
        if body is None:
            return {"models": [{"name": "m", "digest": "1"}], "data": [{"id": "m", "root": model}]}
        arguments = [{"item": "tea"}, "{broken", {"item": "tea"}][turn := len(body["messages"]) // 2]
        arguments = json.dumps(arguments) if kind == "openai" and turn != 1 else arguments
        message = {"tool_calls": [{"function": {"name": "buy" if turn else "price", "arguments": arguments}}]}
        if kind == "ollama":
            return {"message": message | {"content": "", "thinking": "hm"}, "done": True}
        return {"choices": [{"message": message | {"content": None, "reasoning_content": "hm"}}]}

    with mock(answer) as (url, posts):
        episode, cached = (drillyard.play(Shop, f"{kind}:m@{url}", thinking="on") for _ in range(2))
    assert episode == cached and episode.solved and [turn.malformed for turn in episode.turns] == [False, True, False]
    assert episode.turns[0].reply.action.reasoning == "hm" and len(posts) == 3
    _, said, result = posts[1]["messages"]
    assert posts[1]["tools"] == list(episode.tools) and result["role"] == "tool"
    assert said["tool_calls"][0]["function"]["arguments"] == (
        {"item": "tea"} if kind == "ollama" else '{"item": "tea"}'
    )
    assert posts[1]["think"] if kind == "ollama" else posts[1]["chat_template_kwargs"]["enable_thinking"]
