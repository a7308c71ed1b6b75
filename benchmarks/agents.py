"""Does the token alone choose the agent? Every agent is asked the same questions, and has its own answer to each.

    python benchmarks/agents.py [--seeds 0 1 2]

`sft` runs with its defaults. It fails unless 95% of the answers to questions that it never saw are exactly right.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import drillyard

ANSWERS = {"archivist": "Filed under {}.", "courier": "Parcel {} is on its way.", "auditor": "I have checked {} twice."}
QUESTIONS = ["What about item {}?", "Any news of {}?", "Please deal with number {}.", "{}: status?"]
TRAINED, TESTED = 150, 40


def share_right(seed, folder):
    rng = random.Random(seed)
    asked = [
        (rng.choice(QUESTIONS).format(number), number) for number in rng.sample(range(100, 1000), TRAINED + TESTED)
    ]
    rows = [
        {"agent": agent, "prompt": question, "completion": answer.format(number)}
        for question, number in asked[:TRAINED]
        for agent, answer in ANSWERS.items()
    ]
    (data := Path(folder, "rows.json")).write_text(json.dumps(rows))
    run, right = drillyard.sft(data, seed=seed, out=Path(folder, "run"))["run"], 0
    for agent, answer in ANSWERS.items():
        speaker = drillyard.load(run, agent=agent, max_new_tokens=16)
        right += sum(
            speaker.reply(question)["content"] == answer.format(number) for question, number in asked[TRAINED:]
        )
    return right / (TESTED * len(ANSWERS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", help="a folder to keep the runs in")
    arguments, shares = parser.parse_args(), []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(arguments.keep or scratch, f"agents-{seed}")).mkdir(parents=True)
            shares.append(share_right(seed, folder))
        print(f"seed {seed}: {shares[-1]:.1%} of {TESTED * len(ANSWERS)} answers are right", flush=True)
    if min(shares) < 0.95:
        raise SystemExit("Missed: 95% on every seed")
