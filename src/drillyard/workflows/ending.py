"""What `train` and `sft` do last."""

from pathlib import Path

from drillyard.errors import DrillyardError
from drillyard.runs.folder import Run, model_source
from drillyard.runs.manner import Manner
from drillyard.runs.store import Store
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.cards import write_card
from drillyard.workflows.push import push
from drillyard.workflows.report import Report, write_page


def conclude(run: Run, figures: Figures, manner: Manner, store: Store | None = None) -> Report:
    """report.json marks the run as finished, so it is written after all that belongs to it."""
    manner.write(folder := Path(model_source(str(run.path))))
    write_card(folder, run, figures)
    write_page(run, figures, store)
    run.save_report(figures)
    if not (repo := (config := run.config()).get("push")):
        return Report(figures)
    try:
        return Report(
            figures, pushed=push(run.path, repo, **{key: config.get(key) for key in ("cache_dir", "trust_remote_code")})
        )
    except DrillyardError as error:
        raise type(error)(f"The run is finished, in {run.path}, but was not pushed. {error}") from error
