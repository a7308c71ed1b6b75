"""A run's model card. It may be published, so it holds no local path and nothing that was said in training."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from drillyard.views import tuning, words
from drillyard.views.words import Figures

SETTINGS = ["algorithm", "steps", "warm_start", "tasks_per_step", "group_size", "batch_size", "learning_rate"]
SETTINGS += ["temperature", "kl", "full", "lora_rank", "precision", "quantize", "thinking", "seed"]


def card(
    config: Figures, report: Figures, base: str, licence: str | None, agents: Mapping[str, str], usage: str
) -> str:
    """`usage` is Markdown."""
    tuned, remembers = "env" not in config, config.get("algorithm") == "memory"
    facts = {"base_model": base} if "/" in base and ":" not in base else {}
    facts |= {"license": licence} if licence else {}
    sources = dict.fromkeys(public_name(config[key]) for key in ("env", "data") if config.get(key))
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in facts.items()),
        "pipeline_tag: text-generation\ntags: [drillyard]\n---\n",
        f"# {_code(base)} {'with a memory of' if remembers else 'trained on'} {' and '.join(map(_code, sources))}\n",
        tuning.verdict(report) if tuned else words.verdict(report),
        "Brackets hold 95% intervals.\n",
        *_table(tuning.results_table(report) if tuned else _evaluations(report)),
        *(f"- Alert: {_code(alert['kind'])}" for alert in report["alerts"]),
        *(f"- {notice}" for notice in report.get("notices", ())),
        f"\nThe base model's licence{f' is {_code(licence)}' if licence else ' could not be looked up'}.\n",
        f"## Use\n\n{usage}\n",
    ]
    if agents:
        lines += [
            "## Agents\n\nAn agent's token opens the first user message.\n",
            *_table([("agent", "token"), *agents.items()]),
        ]
    settings = [(key, str(config[key])) for key in SETTINGS if key in config]
    return "\n".join(
        [
            *lines,
            "## Settings\n",
            *_table([("option", "value"), *((key, public_name(value)) for key, value in settings)]),
        ]
    )


def python_usage(repo: str | None, agent: str | None) -> str:
    place = f"snapshot_download({json.dumps(repo)})" if repo else '"."'
    return "\n".join(
        [
            "With the system prompt, tools and action pattern of training" + (":" if repo else ", from this folder:"),
            "\n```python\nimport drillyard" + "\nfrom huggingface_hub import snapshot_download" * bool(repo),
            f"\nmodel = drillyard.load({place}{f', agent={json.dumps(agent)}' * bool(agent)})",
            'print(model.reply([{"role": "user", "content": "Hello"}])["content"])\n```',
        ]
    )


def served_usage(format: str) -> str:
    commands = {
        "gguf": "llama-server -m model.gguf --temp 0",
        "ollama": "ollama create trained\nollama run trained Hello",
    }
    return f"From this folder. The template has training's system prompt and tools.\n\n```sh\n{commands[format]}\n```"


def public_name(name: str) -> str:
    """Of a model, an environment, a function or data, without its folder or its server."""
    if "://" in name:
        return name.partition("@")[0] if name.startswith(("ollama:", "openai:")) else "a remote environment"
    return Path(name).name if Path(name).is_absolute() else name


def _evaluations(report: Figures) -> Sequence[Sequence[str]]:
    rows = [
        (label, words.evaluation(report[phase]).strip()) for phase, label in words.PHASES.items() if report.get(phase)
    ]
    return [("held out", "result"), *rows] if rows else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    cells = [rows[0], ["---"] * len(rows[0]), *([_code(text).replace("|", "\\|") for text in row] for row in rows[1:])]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _code(text: str) -> str:
    """Within backticks, no Markdown or HTML acts."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`" if text else ""
