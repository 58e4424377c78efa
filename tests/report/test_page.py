"""Opens the page in headless Chromium, offline."""

import dataclasses
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from mtflms.findings import Finding
from mtflms.report import store
from mtflms.report.model import Device, Placement, Report, Work
from tests.report import samples


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page, alone in its folder. It may log nothing, and ask for nothing but itself."""
    context = browser.new_context(offline=True)
    logged, requests = [], []

    def open_page(report, scheme="light"):
        store.write(report, str(tmp_path / "written"))
        path = (tmp_path / "written" / "report.html").replace(tmp_path / "page.html")
        page = context.new_page()
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", logged.append)
        page.on("request", lambda request: requests.append(request.url))
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert logged == []
    assert set(requests) == {(tmp_path / "page.html").as_uri()}


def test_the_page_has_the_verdict_each_card_and_the_run(show):
    page = show(samples.healthy(devices=(samples.card(), samples.card("/device:GPU:1"))))
    expect(page.locator("#verdict")).to_have_text("ok")
    expect(page.locator("#card-1 .curve")).to_have_count(2)
    expect(page.locator("#card-1 .plot .label")).to_have_text(["budget 160 MiB", "measured 147 MiB"])
    expect(page.locator("#card-1")).to_contain_text("batch=8, heads=4/model")
    expect(page.locator("#work .total td:first-child")).to_have_text(["/device:GPU:0", "/device:CPU:0"])
    for text in ("2.15.1", """mtflms t5 --gin_param="SwapConfig.budget='160MiB'\"""", "SwapConfig.budget = '160MiB'"):
        expect(page.locator("#run")).to_contain_text(text)


def test_state_on_the_host_is_no_part_of_the_peak(show):
    resident = dataclasses.replace(samples.card(), resident_bytes=90 << 20, host_state_bytes=0)
    offloaded = dataclasses.replace(samples.card("/device:GPU:1"), resident_bytes=260 << 20, host_state_bytes=200 << 20)
    page = show(samples.healthy(devices=(resident, offloaded)))
    expect(page.locator("#card-0")).to_contain_text("90.0 MiB of it stays resident")
    expect(page.locator("#card-1")).to_contain_text("200 MiB more waits on the host")
    expect(page.locator("#card-1")).not_to_contain_text("stays resident")


def test_the_table_is_searched_filtered_sorted_and_paged(show):
    page = show(samples.healthy())
    rows = page.locator("#rows tr")
    page.click("#next")
    expect(page.locator("#count")).to_contain_text("16 to 19 of 19")
    page.click("[data-sort=bytes]")
    expect(rows.first).to_contain_text("embedding")
    page.fill("#search", "SOFTMAX block_004")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("it is recomputed because")
    page.click("[data-search='encoder/block_002']")
    expect(rows).to_have_count(3)
    page.click("#actions [value=swapped]")
    expect(rows).to_contain_text("block_002/attention/scores")
    page.fill("#search", "no such tensor")
    expect(page.locator("#count")).to_have_text("No tensor matches.")


def test_the_chart_has_hover_and_zoom(show):
    page = show(samples.healthy())
    plot, first_tick = page.locator(".plot"), page.locator(".plot text", has_text="%").first
    plot.hover(position={"x": 0, "y": 100})
    expect(page.locator(".tooltip")).to_contain_text("without mtflms30.0 MiB")
    plot.drag_to(plot, source_position={"x": 400, "y": 100}, target_position={"x": 600, "y": 100})
    expect(first_tick).not_to_have_text("0%")
    plot.hover(position={"x": 0, "y": 100})
    expect(page.locator(".tooltip")).to_contain_text("as planned140 MiB")
    page.get_by_role("button", name="Reset").click()
    expect(first_tick).to_have_text("0%")


def test_names_stay_text(show):
    text = samples.HOSTILE + "<!-- \"'{{ 1 }}&amp;"
    row = dataclasses.replace(
        samples.card().tensors[0], name=text, layer=text, dimensions=text, dtype=text, reason=text
    )
    page = show(
        samples.healthy(
            devices=(dataclasses.replace(samples.card(text), description=text, tensors=(row,)),),
            findings=(Finding(text, "fatal", text, text, (text,)),),
            placement=Placement("ok", 1, "step", (Work(text, text, 1, 1, 1),)),
            versions={text: text},
            command=(text,),
            gin_config=text,
        )
    )
    page.fill("#search", samples.HOSTILE)
    for selector in ("#rows .mono", "[data-search]", ".finding p", ".fix pre", "#work .mono", "#run details pre"):
        expect(page.locator(selector)).to_have_text(text)
    assert set(page.locator("main b").all_text_contents()) <= {
        "Fix",
        "1.20x",
        *(f"{n} MiB" for n in (500, 160, 140, 147)),
    }


@pytest.mark.parametrize("devices", [(), (Device("/device:GPU:0"),)])
def test_a_failed_run_shows_its_finding_and_fix(show, devices):
    page = show(dataclasses.replace(samples.failed(), devices=devices))
    expect(page.locator("#verdict")).to_have_text("no_gpu")
    assert page.locator(".fix pre").text_content() == samples.FIX
    expect(page.locator(".chart, #tensors, #work")).to_have_count(0)


def test_the_theme_follows_the_system_and_the_button(show):
    page = show(Report(), scheme="dark")

    def brightness():
        return page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")

    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200


def test_a_large_model_makes_a_small_page(show, tmp_path):
    card = samples.card(layers=2700, points=25_000)
    tensors = tuple(dataclasses.replace(row, layer=row.layer[:-2]) for row in card.tensors)
    page = show(samples.healthy(devices=(dataclasses.replace(card, tensors=tensors),)))
    page.fill("#search", "block_2699")
    expect(page.locator("#rows tr")).to_have_count(3)
    assert page.locator("*").count() < 2000
    assert (tmp_path / "page.html").stat().st_size < 1_500_000
