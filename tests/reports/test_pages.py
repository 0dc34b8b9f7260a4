"""The reports, in Chromium."""

import io
import shutil

import pytest

import nbllm
from tests.support import HARBOUR, LIGHTHOUSE, TINY, chat, json_lines, logged

HOSTILE = "</div><script>alert(0)</script><img src=x onerror=a()> {{ 7*7 }} &amp; 海 \x1b[2J\u202e."
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens report.html on a phone's screen, and checks that it asks for nothing, runs nothing, and fits."""
    page, path, events = (
        browser.new_page(viewport={"width": 400, "height": 800}),
        tmp_path / "report.html",
        [],
    )
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda each: events.append(each))
    page.on("request", lambda request: events.append(request.url))

    def opened():
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("script, img, link").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        return page

    yield opened
    page.close()


def tune(tmp_path, model, text, **settings):
    settings = nbllm.FinetuneSettings(report=tmp_path / "report.html", learning_rate=1e-3, **settings)
    return nbllm.finetune(model, text, tmp_path / "<b>tuned.gguf", settings)


def score(tmp_path, model, text, **settings):
    settings = nbllm.PerplexitySettings(report=tmp_path / "report.html", context=64, **settings)
    return nbllm.perplexity(model, text, settings)


def test_a_runs_page(tmp_path, opened):
    prompts = ["The keeper", HOSTILE]
    result = tune(
        tmp_path, TINY, LIGHTHOUSE, context=64, steps=9, eval_every=3, val_file=HARBOUR, watch_file=HARBOUR,
        report_prompts=prompts,
    )  # fmt: skip
    page = opened()
    summary = result.summary
    tiles = [summary.verdict_reason, summary.forgot_reason, summary.command, summary.advice]
    assert page.locator(".tiles p").all_inner_texts() == tiles
    assert page.locator(".details li").all_inner_texts()[:-1] == list(result.findings[4:])
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("svg").all()] == [True] * 4
    for label in ("training", "held out", "watched", f"best: step {result.best_step}"):
        assert page.locator("svg").get_by_text(label, exact=True).is_visible()
    assert page.locator(".sample .context").all_text_contents() == ["The keeper", SHOWN]
    greedy = nbllm.GenerateSettings(temperature=0, max_tokens=48)
    for side, model in (("before", TINY), ("after", result.output)):
        assert page.locator(f".{side}").first.text_content() == nbllm.generate(model, prompts[0], greedy).text
    assert page.get_by_role("row", name="learning rate").inner_text().split()[-1] == "0.001"
    assert page.get_by_role("cell", name="<b>tuned.gguf").is_visible()


@pytest.mark.parametrize("prompts", [[], ["Who?"]])
def test_a_chat_runs_samples_are_replies(tmp_path, opened, chat_model, prompts):
    data = json_lines(tmp_path / "chats.jsonl", [{"messages": chat("Who?", "The keeper.")}])
    tune(tmp_path, chat_model, data, steps=1, val_split=0, lora_rank=2, report_prompts=prompts)
    page = opened()
    assert page.locator(".sample .context").text_content() == "Who?"
    assert page.locator(".sample .expected").all_text_contents() == ([] if prompts else ["The keeper."])


def test_a_scoring_page_shades_the_text_by_loss(tmp_path, opened):
    (text := tmp_path / "<i>.txt").write_text(HARBOUR.read_text()[:200] + HOSTILE)
    score(tmp_path, TINY, text, stride=32, token_losses=tmp_path / "losses")
    page, losses = opened(), logged(tmp_path / "losses", "loss")[:40]
    assert page.locator(".text").text_content() == HARBOUR.read_text()[:200] + SHOWN
    assert page.locator("h3").inner_text() == str(text)
    spans = page.locator(".text span[title]").evaluate_all(
        "all => all.map(x => [x.title, getComputedStyle(x).backgroundColor])"
    )
    assert [title for title, _ in spans[:40]] == [f"loss {loss:.2f}" for loss in losses]
    assert spans[losses.index(min(losses))][1] != spans[losses.index(max(losses))][1]


def test_a_comparison_is_shaded_by_change(tmp_path, opened):
    tuned = tune(tmp_path, TINY, LIGHTHOUSE, context=64, steps=20).output
    score(tmp_path, TINY, [HARBOUR, io.StringIO("I lit the lamp.")], compare=[tuned, TINY])
    page = opened()
    assert page.locator(".summary p").first.inner_text().startswith(f"Verdict: better. {tuned} has")
    first, _, same, _ = page.locator(".text").all()
    assert first.locator("[class^=down]").count() > first.locator("[class^=up]").count() > 0
    assert same.locator("[class^=down], [class^=up]").count() == 0
    assert "better" in page.get_by_role("row", name="<b>tuned.gguf").inner_text()
