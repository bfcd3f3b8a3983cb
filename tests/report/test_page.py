"""The report in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = "<script>window.hit=1</script><img src=x onerror=window.hit=1><|endoftext|>"
CLAIMS = f"""
    TEXT = {HOSTILE!r}
    ROWS = [dict(prompt=TEXT + " so" * i, correct="he", incorrect="she", side=TEXT + str(i % 2)) for i in range(10)]

    @pytest.mark.claim("hostile", TEXT, section=TEXT)
    @pytest.mark.parametrize("case", [TEXT])
    def test_hostile(model, evidence, case):
        prompts = load_prompts(ROWS, name=TEXT, breakdown="side")
        evidence.note(TEXT)
        evidence.figure(heatmap(TEXT, [[1, -1]], [TEXT], ["a", TEXT]))
        evidence.figure(interval_chart(TEXT, {{TEXT: UP}}))
        assert evidence.above(logit_diff(model, prompts), 99, label=TEXT)

    @pytest.mark.claim("kinds", "Every kind of check", question="robust")
    @mixed
    def test_kinds(model, prompts, evidence):
        evidence.below(ablation_grid(model, prompts, "L0H0"))
        evidence.beats_chance(chance(model, prompts, "L0H0 L1H0 L2H0", sets=40))
        evidence.in_top(patch_heads(model, prompts), "L0H0", 3)
        evidence.above(difference(UP, FLAT))
        evidence.above([1.0, 2.0])
        evidence.reproduces(TEXT, TEXT)
        evidence.above(logit_diff(model, drop_unpatchable(model, load_prompts([
            dict(prompt="Ann saw", corrupted=other, correct="he", incorrect="she") for other in ("Tom saw", "Tom")]))))

    @pytest.mark.claim("skipped", "A skipped claim")
    def test_skipped(evidence):
        pytest.skip(TEXT)
"""


@pytest.fixture
def open_page(project):
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    project.write(CLAIMS)
    project.run().assert_outcomes(failed=2, skipped=1)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_page(**options):
            page, trouble = browser.new_context(offline=True, **options).new_page(), []
            page.on("request", lambda request: request.url.endswith("replication.html") or trouble.append(request.url))
            page.on("pageerror", trouble.append)
            page.goto((project.path / "reports/replication.html").as_uri())
            return page, trouble

        yield open_page


def test_the_page_is_offline_escaped_linked_and_fits_a_phone(open_page):
    for width in (1280, 420):
        page, trouble = open_page(viewport={"width": width, "height": 800})
        assert page.locator("#findings").bounding_box()["y"] < 400
        page.click("#show_all_details")
        page.click("#claim-hostile summary")
        assert (page.evaluate("window.hit"), trouble) == (None, [])
        assert page.locator("#claim-hostile td.text").first.inner_text() == HOSTILE
        assert page.locator("#results-table .col-verdict").count() == 3
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        links = page.locator("#matrix a").evaluate_all("links => links.map(link => link.hash)")
        assert [page.locator(link).count() for link in links] == [1] * 6

    page, _ = open_page(java_script_enabled=False)
    assert page.locator("#matrix .badge").all_inner_texts() == ["FAIL, refuted", "FAIL, refuted", "skipped"]
    assert [page.locator(f"#claim-kinds svg.{kind}").count() for kind in ("curve", "null")] == [2, 1]
    assert "1 more left out" in page.locator("#claim-kinds").inner_text()
