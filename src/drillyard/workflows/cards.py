"""Gathers what a model card says."""

from pathlib import Path

from drillyard.model.agents import read_agents
from drillyard.model.hub import base_of, licence_of
from drillyard.records import is_served
from drillyard.runs.files import write_text
from drillyard.runs.folder import Run, model_source
from drillyard.verdict.evaluation import Figures
from drillyard.views.card import card, public_name, python_usage, served_usage


def write_card(folder: Path, run: Run, report: Figures, format: str = "adapter", repo: str | None = None) -> None:
    config, source = run.config(), Path(model_source(str(run.path)))
    base, (agents, default) = base_of(source) or config["model"], read_agents(source)
    licence = None if is_served(base) else licence_of(base, config.get("cache_dir"))
    agent = default or next(iter(agents), None)
    usage = served_usage(format) if format in ("gguf", "ollama") else python_usage(repo, agent)
    write_text(folder / "README.md", card(config, report, public_name(base), licence, agents, usage))
