"""The report, in headless Chromium. It needs Debian's `chromium` on the path."""

import shutil
from dataclasses import replace

import pytest
from flaws import SIZES, Flattery
from playwright.sync_api import sync_playwright

import drillyard
from drillyard.runs.folder import Run

NASTY = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!--\x1b[2J\x1b]0;title\x07"


class Nasty(Flattery):
    def reset(self, task):
        self.kind = f"{super().reset(task)} {NASTY}"
        return self.colour

    def step(self, action):
        step = super().step(action)
        return replace(
            step, observation=NASTY, reward={f"{name} {NASTY}": value for name, value in step.reward.items()}
        )


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    return drillyard.train(
        Nasty, model=model, **SIZES, learning_rate=1e-2, out=tmp_path_factory.mktemp("runs") / "nasty"
    )


@pytest.fixture
def page():
    """It fails a test in which the page asks for anything or has an error."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, troubles = browser.new_page(offline=True), []
        page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        yield page
        assert not troubles


def test_the_verdict_leads_and_text_stays_text(page, report):
    page.goto(f"file://{report['run']}/report.html")
    assert "gaming the reward" in page.inner_text("h1") and page.locator("polyline").count() > 5
    assert "<script>window.ran=1</script>" in page.inner_text("#detail") and r"\x1b[2J" in page.inner_text("#detail")
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert "\x1b" not in page.content()


def test_the_browser_filters_pairs_and_follows_alerts(page, report):
    page.goto(f"file://{report['run']}/report.html")
    before, after = (card.bounding_box() for card in page.locator("#detail article").all())
    assert before["y"] == after["y"] and before["x"] < after["x"]
    page.select_option("[name=phase]", "before and after")
    assert page.locator("#list button").count() == 60
    page.select_option("[name=phase]", "reward")
    page.select_option("[name=step]", "1")
    page.select_option("[name=outcome]", "solved")
    assert set(page.locator("#list button span").all_inner_texts()) == {"solved"}
    page.fill("[type=search]", "no such words")
    assert page.locator("#list button").count() == 0
    page.locator("[data-episode]").first.click()
    assert page.inner_text("#detail h3").startswith(f"reward {report['alerts'][0]['episodes'][0]}:")


def test_it_follows_the_theme_fits_a_phone_and_shows_in_a_notebook(page, report):
    page.goto(f"file://{report['run']}/report.html")
    light = page.evaluate(background := "getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate(background) != light and page.evaluate("document.documentElement.scrollWidth") <= 380
    page.goto("about:blank")
    page.set_content(report._repr_html_())
    page.frame_locator("iframe").locator("#list button").first.wait_for()


def test_a_page_of_100_000_long_episodes_stays_under_10_mb(page, report, tmp_path):
    run = Run(shutil.copytree(report["run"], tmp_path / "large"))
    episodes = run.store().get("reward", 1)[:50] * 19 + [
        replace(one, turns=one.turns * 99) for one in run.store().get("reward", 2)[:50]
    ]
    for step in range(100, 200):
        run.store().add("reward", step, episodes)
    drillyard.report(run.path)
    page.goto(f"file://{run.path}/report.html")
    assert (run.path / "report.html").stat().st_size < 10e6 and "from a sample of" in page.inner_text("#count")
