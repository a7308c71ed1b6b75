"""Against other people's libraries, which `.ci/full` installs."""

import runpy

import gem
import nbformat
from nbclient import NotebookClient
from toys import ROOT

import drillyard


def test_a_game_from_gem_repeats_and_trains(quick):
    game = drillyard.from_gym(
        lambda: gem.make("game:GuessTheNumber-v0-easy"),
        lambda reward, info: reward == 1,
        action_pattern=r"\\boxed\{[1-9]\}",
    )
    assert 0.15 < drillyard.evaluate(game, "random")["success"] < 0.55
    assert drillyard.evaluate(game, "random") == drillyard.evaluate(game, "random")
    report = drillyard.train(game, **quick | {"steps": 2, "max_new_tokens": 12})
    assert report["training"]["episodes"] == 24 and report["after"]["malformed_turns"] == 0


def test_the_arithmetic_example_drives_trl(model, tmp_path):
    trainer = runpy.run_path(ROOT / "examples/arithmetic.py")["trl_trainer"](
        model, max_steps=1, output_dir=tmp_path, logging_steps=1
    )
    trainer.train()
    assert {"rewards/correct/mean", "rewards/brief/mean"} <= trainer.state.log_history[0].keys()


def test_the_notebook_runs_from_top_to_bottom_on_real_weights(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert any("It learned" in html for html in shown) and list(tmp_path.glob("runs/*/Modelfile"))
