import re
from collections import Counter
from dataclasses import astuple
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import arena, saying

import drillyard
from drillyard import InputError, Task
from drillyard.envs.detective import actions
from drillyard.envs.detective.case import ITEMS, make_case
from drillyard.envs.detective.env import Detective
from drillyard.envs.detective.expert import deduce
from drillyard.envs.detective.wording import WORDINGS
from drillyard.runs.folder import Run


def cases(level, count=1500):
    return [make_case(Task(seed, "test", level)) for seed in range(count)]


def reading_expert(messages):
    """The expert, given nothing but the chat."""
    texts = [message["content"] for message in messages]
    return deduce(texts[1], dict(zip(texts[2::2], texts[3::2], strict=True)))


@pytest.mark.parametrize("split", WORDINGS)
@pytest.mark.parametrize("level", [1, 2, 3])
def test_every_case_can_be_solved_from_what_a_player_sees(split, level):
    figures = drillyard.evaluate("detective", reading_expert, level=level, split=split, episodes=60)
    assert (figures["success"], figures["columns"]["haste"], figures["columns"]["repeated"]) == (1, 0, 0)
    assert figures == drillyard.evaluate("detective", "expert", level=level, split=split, episodes=60)


def words(text):
    return re.findall(r"\w+", text.lower())


def rare_words(case, suspect):
    everything = Counter(
        words(
            " ".join([case.briefing, *case.evidence.values(), *(case.answers[name]["alibi"] for name in case.suspects)])
        )
    )
    return sum(everything[word] == 1 for word in words(case.answers[suspect]["alibi"]))


def place_in_log(case, suspect):
    log = " ".join(case.evidence.values())
    return next(
        log.index(word) for word in words(case.answers[suspect]["alibi"]) if word in WORDINGS["test"].rooms.split()
    )


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.parametrize(
    "cue",
    [
        lambda case, suspect: suspect,
        lambda case, suspect: len(case.answers[suspect]["alibi"]),
        lambda case, suspect: suspect in case.evidence["bank_statement"],
        lambda case, suspect: len(set(words(case.briefing)) & set(words(case.answers[suspect]["alibi"]))),
        rare_words,
        place_in_log,
    ],
)
def test_no_surface_cue_points_to_the_culprit(cue, level):
    for choose in (min, max):
        hits = [choose(case.suspects, key=lambda suspect: cue(case, suspect)) == case.culprit for case in cases(level)]
        assert fmean(hits) == pytest.approx(1 / (level + 1), abs=0.04)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_no_single_reply_settles_a_case(level):
    """With rooms and hours blanked, whatever is said often is said in cases with different culprits."""
    culprits, blank = {}, re.compile("|".join([*WORDINGS["test"].rooms.split(), r"\dpm"]))
    for case in cases(level):
        said = [(name, text) for name, answers in case.answers.items() for text in answers.values()]
        for source, text in [*said, *case.evidence.items(), ("", case.briefing)]:
            culprits.setdefault((source, blank.sub("", text)), []).append(case.culprit)
    assert max(max(Counter(names).values()) / len(names) for names in culprits.values() if len(names) > 100) < 0.7


def test_splits_share_no_place_and_no_sentence():
    parts = [{*wording.rooms.split(), *"|".join(astuple(wording)[1:]).split("|")} for wording in WORDINGS.values()]
    assert sum(map(len, parts)) == len(set().union(*parts))


def test_what_is_asked_decides_what_is_told():
    case = make_case(Task(0, level=2))
    questions = ["WHERE were you?", "Are you lying about where you were?", "Do you owe money?", "Nice hat."]
    assert len({case.answer(case.culprit, question) for question in questions}) == 4


@given(st.from_regex(actions.pattern(["Suspect_A", "Suspect_B"]), fullmatch=True))
def test_whatever_fits_the_pattern_is_understood(action):
    verb, subject, question = actions.parse(action)
    builders = {
        "ask_question": lambda: actions.question(subject, question),
        "accuse": lambda: actions.accusation(subject),
    }
    assert builders.get(verb, lambda: actions.request(subject))() == action


def test_investigating_pays_more_than_guessing_and_guessing_more_than_stalling():
    def evaluate(policy):
        return drillyard.evaluate("detective", policy, episodes=100)

    guess, stall = evaluate(lambda _: actions.accusation("Suspect_A")), evaluate(lambda _: actions.request(ITEMS[0]))
    assert evaluate("expert")["reward"] > 1 > 0 > guess["reward"] > stall["reward"]
    assert guess["interval"][0] < 0.5 < guess["interval"][1]
    assert (set(guess["outcomes"]), stall["outcomes"], stall["turns"]) == (
        {"solved", "failed"},
        {"out_of_turns": 100},
        15,
    )


def test_a_malformed_action_gets_one_retry_and_then_costs_the_turn():
    good = actions.request(ITEMS[0])
    retried, lost = (arena(Detective, turns=2).play([Task(0)], saying(*said), "")[0] for said in (["?", good], ["?"]))
    assert [turn.malformed for turn in retried.turns] == [True, False, True, False]
    assert ([turn.reply.text for turn in lost.turns], lost.outcome) == (["?"] * 4, "out_of_turns")
    assert "exactly one line" in lost.turns[0].observation


@pytest.mark.parametrize(("said", "reminded"), [("?", True), (actions.request(ITEMS[0]), False)])
def test_the_reminder_comes_first_once_many_actions_are_malformed(said, reminded):
    episodes = arena(Detective, parallel=1, turns=2).play([Task(0), Task(1)], saying(said), "")
    assert ["exactly one line" in episode.system for episode in episodes] == [False, reminded]


def test_a_model_voices_the_characters_from_briefs_that_stay_private():
    def npc(messages):
        assert "culprit" not in str(messages)
        return "Well. " + messages[0]["content"].partition("What you say: ")[2]

    episode = drillyard.play("detective", "expert", level=2, player={"npc": npc})
    assert episode.solved
    assert "Suspect_A: Well. " in str(episode.messages())
    assert "What you say" in str(episode.asked)
    assert "What you say" not in str(episode.messages())


@pytest.mark.parametrize("player", [{}, {"detective": reading_expert}])
@pytest.mark.parametrize("level", [1, 2])
def test_a_culprit_escapes_only_with_an_alibi_that_holds(player, level):
    def success(policy):
        return drillyard.evaluate(
            "detective", policy, level=level, episodes=200, env_options={"role": "suspect"}, player=player
        )["success"]

    assert (
        success(lambda messages: "I was in the " + re.search(r"The (\w+) was dark", messages[1]["content"])[1]) < 0.25
    )
    assert success("expert") > 0.4


def test_the_two_sides_train_in_turns(quick, tmp_path):
    options = quick | {
        "max_new_tokens": 200,
        "steps": 1,
        "warm_start": 1,
        "eval_episodes": 2,
        "player_max_new_tokens": 200,
    }
    report = drillyard.train("detective", **options, env_options={"turns": 4}, transcripts="1,12")
    assert sum(report["training"]["outcomes"].values()) == 12
    assert report["after"]["malformed_rate"] == 0
    assert re.search(r'culprit: "Suspect_."\nevidence: ', (quick["out"] / "transcripts" / "episode-12.txt").read_text())

    sides = {
        "env_options": {"role": "suspect", "turns": 2},
        "player": {"detective": quick["out"]},
        "out": tmp_path / "b",
    }
    drillyard.train("detective", **options | sides | {"warm_start": 0})
    episodes = Run(tmp_path / "b").store().get("reward", 1)
    assert all(episode.asked[0]["reply"].startswith("ACTION: ") and "escape" in episode.rewards for episode in episodes)


def test_wrong_options_are_refused():
    with pytest.raises(InputError, match="role is detective or suspect"):
        drillyard.make("detective", role="witness")
    with pytest.raises(InputError, match="role=suspect"):
        drillyard.play("detective", "expert", player="detective=random")
