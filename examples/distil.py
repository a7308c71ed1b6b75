"""The whole path: a served teacher plays, a small model learns from that and then from rewards, and it is exported.

python examples/distil.py ollama:qwen2.5:7b runs/distil
"""

import sys
from pathlib import Path

import drillyard

ENV = f"{Path(__file__).with_name('guess.py')}:Guess"


def distil(teacher: str, folder: Path) -> None:
    drillyard.evaluate(ENV, teacher, split="train", episodes=100, temperature=0.7, out=folder / "teacher")
    drillyard.episodes(folder / "teacher", outcome="solved", export=folder / "solved.jsonl")
    drillyard.sft(folder / "solved.jsonl", out=folder / "taught")
    report = drillyard.train(ENV, model=folder / "taught", steps=20, out=folder / "trained")
    drillyard.export(folder / "trained", format="ollama", out=folder / "ollama")
    print(f"Solved {report['before']['success']:.0%} when taught, and {report['after']['success']:.0%} after rewards.")
    print(f"Serve it with: ollama create guesser -f {folder}/ollama/Modelfile")


if __name__ == "__main__":
    distil(sys.argv[1], Path(sys.argv[2]))
