import asyncio

import pytest
from servers import chat, mock
from toys import Echo, arena, saying

import drillyard
from drillyard import DrillyardError, InputError, Step, Task, Unavailable
from drillyard.runs.folder import Run


class Judged(Echo):
    levels = 1

    @classmethod
    async def score(cls, episodes):
        return list(map(float, await asyncio.gather(*(cls.ask("judge", episode.opening) for episode in episodes))))


def test_score_sees_a_tasks_episodes_across_waves_with_those_out_of_turns():
    class Ranked(Echo):
        def score(self, episodes):
            return [{"rank": self.prize * number} for number, _ in enumerate(episodes)]

    episodes = arena(Ranked, parallel=2, prize=2).play(
        [Task(seed) for seed in range(4) for _ in range(3)], saying("1"), ""
    )
    assert [episode.rewards["rank"] for episode in episodes] == [0, 2, 4] * 4
    assert {episode.outcome for episode in episodes} == {"solved", "out_of_turns"}


def test_a_judge_that_fails_sets_its_group_aside_and_no_other(quick):
    def judge(messages):
        if messages[0]["content"] == "2":
            raise Unavailable("out to lunch")
        return "7"

    drillyard.train(
        Judged, **quick | {"eval_episodes": 0, "warm_start": 0, "tasks_per_step": 6}, player={"judge": judge}
    )
    episodes = [episode for step in (1, 2) for episode in Run(quick["out"]).store().get("reward", step)]
    found = {(episode.opening, episode.rewards.get("score"), episode.outcome == "unavailable") for episode in episodes}
    assert found == {("1", 7, False), ("2", None, True), ("3", 7, False)}


def test_a_served_judge_is_set_aside_where_it_fails_and_stops_the_run_where_it_is_down(own_reply_cache):
    options = {"episodes": 30, "retries": 0, "reply_cache": False}
    with mock(chat(lambda messages: (500, {}) if messages[0]["content"] == "2" else "1")) as (url, _):
        figures = drillyard.evaluate(Judged, "expert", player={"judge": f"openai:m@{url}"}, **options)
    assert figures["outcomes"]["unavailable"] == figures["kinds"]["digit 2"]["episodes"] and figures["reward"] == 2
    with (
        mock(chat(lambda messages: (500, {}))) as (url, _),
        pytest.raises(DrillyardError, match=r"30 of 30.*'judge' failed"),
    ):
        drillyard.evaluate(Judged, "expert", player={"judge": f"openai:m@{url}"}, **options)


def test_a_wrong_score_is_refused_before_the_model_loads():
    with pytest.raises(InputError, match=r"Wrong\.score gave a list of 1 for 3 episodes"):
        drillyard.train(type("Wrong", (Echo,), {"score": classmethod(lambda cls, episodes: [1])}), model="/no/model")
    with pytest.raises(InputError, match="Judged asks the player 'judge'"):
        drillyard.train(Judged, model="/no/model")


def test_self_play_trains_against_the_latest_weights_and_is_judged_against_the_first(quick):
    class Mirror(Echo):
        async def reset(self, task):
            self.left = ["1"]
            return await self.ask("rival", "hello")

        def step(self, action):
            return Step("", float(action), done=True)

    players = {"player": "rival=self", "player_temperature": 0, "player_max_new_tokens": 6}
    drillyard.train(Mirror, **quick | {"warm_start": 0, "learning_rate": 0.1}, **players)
    places = (("before", 0), ("reward", 1), ("after", 4), ("reward", 4))
    before, first, after, last = (Run(quick["out"]).store().get(*place)[0].opening for place in places)
    assert before == first == after != last
