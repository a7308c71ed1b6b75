import json
import threading

import pytest
from toys import untimed, write_rows

import drillyard
from drillyard import Env, InputError, Step
from drillyard.cli.main import main
from drillyard.runs.folder import Run
from drillyard.views.words import verdict

ROWS = [{"Question": f"Say {number}", "Answer": number % 3 + 1} for number in range(20)]
NO_MODEL = {"model": "/no/such/model"}


class Quiz(Env):
    action_pattern = "[1-3]"

    def reset(self, task):
        self.answer = int(task.row["Answer"])
        return task.row.pop("question")

    def step(self, action):
        return Step("", float(int(action) == self.answer), done=True, solved=int(action) == self.answer)


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def prompts(tmp_path):
    return write_rows(
        tmp_path / "prompts.jsonl", [{"prompt": row["Question"], "Answer": row["Answer"]} for row in ROWS]
    )


def asked(run, phase, *steps):
    return [episode.opening for step in steps for episode in Run(run).store().get(phase, step)]


def seen(env=Quiz, **options):
    openings = []
    drillyard.evaluate(env, lambda messages: openings.append(messages[0]["content"]) or "1", **options)
    return openings


def right(completions, answer, **kwargs):
    return [text == str(truth) for text, truth in zip(completions, answer, strict=True)]


def test_each_epoch_visits_each_row_once_and_test_rows_never(quick, data, tmp_path):
    sizes = {"steps": 8, "tasks_per_step": 4, "group_size": 2, "eval_episodes": None}
    report = drillyard.train(Quiz, **quick | sizes, data=data, held_out=0.2)
    trained, tested = asked(quick["out"], "reward", *range(1, 9))[::2], asked(quick["out"], "after", 8)
    assert sorted(trained[:16] + tested) == sorted(trained[16:] + tested) == sorted(row["Question"] for row in ROWS)
    assert trained[:16] != trained[16:] and (report["epochs"], report["after"]["tasks"]) == (2, 4)
    assert sorted(seen(data=data, held_out=0.2, seed=7)) == sorted(tested)
    copy = write_rows(tmp_path / "copy.jsonl", ROWS)
    assert drillyard.evaluate(Quiz, quick["out"], test_data=copy)["tasks"] == 4
    more = drillyard.train(
        Quiz, **quick | {"model": quick["out"], "out": tmp_path / "more", "steps": 1}, data=copy, held_out=0.5
    )
    assert more["after"]["tasks"] == drillyard.evaluate(Quiz, tmp_path / "more/adapter", test_data=copy)["tasks"] == 4
    with pytest.raises(InputError, match="the same rows and --columns"):
        drillyard.train(Quiz, model=quick["out"] / "adapter", data=data, columns="prompt=answer")


def test_a_resumed_run_goes_on_where_it_was_and_notices_other_rows(quick, data, tmp_path):
    drillyard.train(Quiz, **quick, data=data, eval_every=2)
    drillyard.train(Quiz, **quick | {"steps": 2, "out": tmp_path / "parts"}, data=data, eval_every=2)
    drillyard.resume(tmp_path / "parts", 4, env=Quiz)
    assert untimed(quick["out"]) == untimed(tmp_path / "parts")
    others = asked(quick["out"], "reward", 1, 2, 3, 4) + asked(quick["out"], "after", 4)
    assert set(asked(quick["out"], "validation", 2)).isdisjoint(others)
    write_rows(data, ROWS[1:])
    with pytest.raises(InputError, match="rows have changed"):
        drillyard.resume(tmp_path / "parts", 5, env=Quiz)


def test_test_data_is_played_whole_and_repeats_count_once_and_leave_training(data, tmp_path, caplog):
    rows = [{"question": f"say  {number}", "answer": 1} for number in [*range(10, 260), 10]]
    test = write_rows(tmp_path / "held.jsonl", rows)
    figures = drillyard.evaluate(Quiz, "random", test_data=test)
    assert (figures["episodes"], figures["tasks"]) == (251, 250)
    assert len(seen(data=data, test_data=test, split="train")) == 10 and "10 rows that ask" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\ufeffMy quiz;\n\nASK;answer\n" + "".join(f"Say {n};1\n;\n" for n in range(20))),
        ("a.json", json.dumps({"data": [{"ask": f"Say {n}", "answer": 1} for n in range(20)]})),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(name, text, data, tmp_path):
    (tmp_path / name).write_text(text)
    assert seen(data=tmp_path / name, columns="question=ask") == seen(data=data)


def test_a_row_without_a_column_is_named_before_the_model_loads(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*ROWS[:12], {"question": "Hm", "answers": 1}, *ROWS[12:]])
    with pytest.raises(InputError, match=r"line 13: Unknown column 'answer'\. Did you mean 'answers'"):
        drillyard.train(Quiz, data=data, **NO_MODEL)
    with pytest.raises(InputError, match="give the rows with --data"):
        drillyard.train(Quiz, **NO_MODEL)


def test_reward_functions_get_what_trl_gives_them(quick, prompts):
    calls = []

    def watch(prompts, completions, completion_ids, Answer, trainer_state, log_extra, **kwargs):
        calls.append((prompts, completions, completion_ids, Answer, trainer_state.global_step))
        assert threading.current_thread() is threading.main_thread()
        log_extra("note", prompts)
        return [None if truth == 1 else 0.5 for truth in Answer]

    async def short(completions):
        return [-len(text) for text in completions]

    report = drillyard.train(prompts, **quick | {"eval_episodes": 0}, reward=[watch, short])
    episodes = Run(quick["out"]).store().get("reward", 4)
    texts, replies, ids, answers, step = calls[-1]
    assert (texts, replies, step) == ([e.opening for e in episodes], [e.turns[0].reply.text for e in episodes], 3)
    assert all(ids) and answers == [int(text[4:]) % 3 + 1 for text in texts]
    assert ["watch" in episode.rewards for episode in episodes] == [answer != 1 for answer in answers]
    assert episodes[0].turns[0].info == {"note": texts[0]} and episodes[0].rewards["short"] == -len(replies[0])
    with pytest.raises(InputError, match=r"resume\(run, reward=function\)"):
        drillyard.resume(report["run"], 5)
    assert drillyard.resume(report["run"], 5, reward=[watch, short])["steps"] == 5


def test_a_chat_prompt_gives_chat_completions(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    calls, file = [], write_rows(tmp_path / "chat.jsonl", [{"prompt": chat}])

    def note(prompts, completions):
        calls.append((prompts, completions))
        return [0] * len(prompts)

    drillyard.evaluate(file, lambda messages: "Ho", reward=note, test_data=file)
    assert calls[-1] == ([chat], [[{"role": "assistant", "content": "Ho"}]])


def test_the_verdict_is_on_reward_unless_solved_is_given(quick, prompts, tmp_path, capsys):
    report = drillyard.train(prompts, **quick, reward=right)
    assert report["after"]["success"] is None and "rests on reward alone" in verdict(report)
    (tmp_path / "mine.py").write_text("def one(answer, **_): return [n == 1 for n in answer]\nalso = one")
    flags = [
        f"--{flag}={tmp_path}/mine.py:{name}"
        for flag, name in (("reward", "one"), ("reward", "also"), ("solved", "one"))
    ]
    assert main(["eval", str(prompts), *flags, f"--test-data={prompts}", "--policy=random", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["success"], figures["columns"]) == (0.35, {"one": 0.35, "one 2": 0.35})


def test_a_malformed_reply_or_an_unfinished_call_is_no_answer(prompts):
    def holds(completions, answer):
        return [str(truth) in text for text, truth in zip(completions, answer, strict=True)]

    def note(text: str):
        return text

    call = drillyard.Action(tool_calls=[drillyard.ToolCall("note", {"text": "1 2 3"})])
    for reply, options in [("1 2 3", {"env_options": {"pattern": "[1-3]"}}), (call, {"tool": note})]:
        figures = drillyard.evaluate(prompts, lambda _, reply=reply: reply, reward=holds, solved=holds, **options)
        assert (figures["success"], figures["reward"]) == (0, 0)


def test_rows_are_one_task_by_all_that_they_ask(tmp_path):
    rows = [{"instruction": "Translate.", "input": word} for word in "abc"]
    rows += [{"prompt": "Hi"}, {"prompt": [{"role": "user", "content": "hi"}]}]
    env = type("Any", (Quiz,), {"reset": lambda self, task: setattr(self, "answer", 1) or "Go."})
    assert drillyard.evaluate(env, "random", test_data=write_rows(tmp_path / "rows.jsonl", rows))["tasks"] == 4


def test_a_file_of_prompts_takes_tools(prompts):
    def double(number: int):
        return 2 * number

    def policy(messages):
        return (
            messages[-1]["content"]
            if messages[1:]
            else drillyard.Action(tool_calls=[drillyard.ToolCall("double", {"number": 1})])
        )

    figures = drillyard.evaluate(prompts, policy, tool=double, solved=right, test_data=prompts)
    assert (figures["success"], figures["turns"]) == (0.35, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need a reward"),
        ({"reward": "mine.py"}, "takes file.py:function"),
        ({"reward": lambda completions: [1.0]}, "a list of 1 for 4 episodes"),
        ({"reward": lambda completions: 1.0}, "Return a list"),
        ({"reward": lambda completions: completions}, "A reward is a finite number"),
        ({"reward": lambda completions, truth: []}, "line .* has no such column"),
        ({"reward": lambda **kwargs: kwargs["truth"]}, "raised KeyError: 'truth'"),
        ({"reward": right, "solved": lambda completions: [0.5] * len(completions)}, "Return true or false"),
        ({"reward": right, "columns": "prompt=answer"}, "a prompt is text"),
    ],
)
def test_wrong_functions_and_rows_are_refused_before_the_model_loads(options, message, prompts):
    with pytest.raises(InputError, match=message):
        drillyard.train(prompts, **options, **NO_MODEL)


def test_a_prompt_that_cannot_fit_is_named_before_training(quick, tmp_path):
    file = write_rows(
        tmp_path / "long.jsonl", [{"prompt": "hello " * (900 if n == 7 else n), "answer": 1} for n in range(1, 30)]
    )
    with pytest.raises(InputError, match="line 7: The system prompt"):
        drillyard.train(file, **quick, reward=right, context=200)


def test_no_run_is_tested_on_what_an_earlier_verb_taught_it(data, model, tmp_path):
    columns = {"columns": "prompt=question,completion=answer", "steps": 1}
    rows = drillyard.sft(data, model=model, out=tmp_path / "first", held_out=0.2, **columns)["data"]["agents"]["all"]
    assert drillyard.evaluate(Quiz, tmp_path / "first", test_data=data)["episodes"] == rows["test"] == 4
    again = drillyard.sft(data, model=tmp_path / "first", seed=1, held_out=0.5, dry_run=True, **columns)["data"]
    assert again["agents"]["all"]["test"] <= 4 and "an earlier run trained on it" in again["dropped"]


def test_a_runs_config_gives_eval_its_task(data, quick):
    after = drillyard.train(Quiz, data=data, **quick | {"steps": 1}, temperature=1.5)["after"]
    assert drillyard.evaluate(Quiz, quick["out"], config=quick["out"] / "config.toml") == after
    with pytest.raises(InputError, match="is a run"):
        drillyard.serve(quick["out"])


def test_a_missing_player_and_tools_from_reset_are_refused_before_any_work(tmp_path):
    class Asker(Env):
        asks = ("seller",)

        def reset(self, task):
            self.tools = [{"name": "wave"}] * (not self.asks)
            return "Hi"

        async def step(self, action):
            return Step(await self.ask("seller", action))

    with pytest.raises(InputError, match="--player seller"):
        drillyard.train(Asker, **NO_MODEL, out=tmp_path)
    Asker.asks = ()
    with pytest.raises(InputError, match="tools cannot be served"):
        drillyard.serve(Asker, port=0)
