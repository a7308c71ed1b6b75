"""Do exports answer as their runs do, in real Ollama and llama.cpp? Both must be on the path.

    PYTHONPATH=tests python benchmarks/exports.py DEVOPS_RUN AGENTS_RUN

The second run is one that benchmarks/agents.py kept. No prompt has a system message, so an export must bring its own.
"""

import random
import sys
import tempfile
from pathlib import Path

from agents import ANSWERS, QUESTIONS
from servers import running, running_ollama

import drillyard
from drillyard.runs.folder import Run

PROMPTS = 40
PLAIN = {"max_new_tokens": 28, "pattern": False, "reply_cache": False}


def devops_prompts(run):
    """Test tasks, each up to its last turn, and what the run says there."""
    episodes = Run(run).store().get("after", Run(run).metrics()[-1]["step"])[:PROMPTS]
    prompts, speaker = [episode.messages()[1:-2] for episode in episodes], drillyard.load(run, **PLAIN)
    return [(prompt, speaker.reply(prompt)["content"]) for prompt in prompts]


def agent_prompts(run):
    rng, speakers = random.Random(0), {agent: drillyard.load(run, agent=agent, **PLAIN) for agent in ANSWERS}
    asked = [
        (rng.choice(list(ANSWERS)), rng.choice(QUESTIONS).format(rng.randrange(1000, 9999))) for _ in range(PROMPTS)
    ]
    return [(f"<|agent:{agent}|>{text}", speakers[agent].reply(text)["content"]) for agent, text in asked]


def agreement(served, pairs):
    speaker = drillyard.load(served, **PLAIN)
    return sum(speaker.reply(prompt)["content"] == answer for prompt, answer in pairs) / len(pairs)


def main(devops, agents, home):
    missed, runs = [], {"devops": (devops, devops_prompts(devops)), "agents": (agents, agent_prompts(agents))}
    for name, (run, _) in runs.items():
        drillyard.export(run, format="ollama", out=home / name)
    with running_ollama(home, **{name: home / name for name in runs}) as url:
        for name, (_, pairs) in runs.items():
            with running(["llama-server", "-m", home / name / "model.gguf", "--port", "{port}"], "/health") as other:
                shares = agreement(f"ollama:{name}@{url}", pairs), agreement(f"openai:{name}@{other}", pairs)
            print(f"{name}: {shares[0]:.1%} of answers are the run's in Ollama, and {shares[1]:.1%} in llama.cpp")
            missed += [f"95% agreement for {name}"] * (min(shares) < 0.95)
        figures = drillyard.evaluate("devops", f"ollama:devops@{url}", devops, level=1, episodes=100, **PLAIN)
    shares = figures["success"], figures["against"]["success"]
    print(f"Level 1 without the pattern: {shares[0]:.0%} in Ollama, and {shares[1]:.0%} for the run")
    if missed := missed + ["80% on level 1, within 5 points"] * (min(shares) < 0.8 or max(shares) - min(shares) > 0.05):
        raise SystemExit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
