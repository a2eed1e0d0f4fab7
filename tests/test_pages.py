"""The worklist, the slide page and the offline report, in Chromium."""

import base64
import io
import json
import re
import shutil
from datetime import datetime, timedelta
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from helpers import cli, damage_tile, edited_bundle, read_csv, wait_for
from mil_engine import Result
from mil_engine.cohort.grouping import Grouping
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.task import Calibration
from mil_engine.outputs.folder import Output
from mil_engine.records import legacy
from mil_engine.scorer import group_cases
from station import serving
from synthetic import GLASS, Lesion, draw_tissue, write_pieces, write_svs

NAME, LESION, MPP = "<b>é #1 & 50%", Lesion(1500, 700, 200), 1.0
URL = f"/slides/{quote(NAME, safe='')}"
PIXELS = draw_tissue(40, 2300, 1700, LESION)
PADDED = Image.fromarray(np.pad(PIXELS, [(1200, 1200), (1200, 1200), (0, 0)]))
HOSTILE = '<img src=x onerror="document.title=1">'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as tool:
        yield tool.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """No script may fail, and nothing may be asked of another machine."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
    page.on(
        "request", lambda sent: re.match("http://(.*@)?127.0.0.1:|data:|file:", sent.url) or faults.append(sent.url)
    )
    yield page
    page.context.close()
    assert faults == []


@pytest.fixture(scope="module")
def viewing(lab, tmp_path_factory):
    with serving(lab.bundle, tmp_path_factory.mktemp("viewing")) as station:
        write_svs(station.slides / f"{NAME}.svs", PIXELS, MPP, compression="zlib")
        station.drop(lab.slide(12), "cold.svs")
        yield station


@pytest.fixture
def station(lab, tmp_path):
    with serving(lab.bundle, tmp_path) as station:
        yield station


def follow(link):
    with link.page.expect_event("load"):
        link.click()


def drawn(page):
    """The viewer's pixels, once all its tiles have come."""
    page.wait_for_function("() => window.viewer?.ariaBusy === 'false'")
    content = base64.b64decode(page.evaluate("() => picture.toDataURL()").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)


def look(page, x, y, scale, **controls):
    """Returns the pixels, and the slide's x and y under each."""
    state = {"x": x, "y": y, "scale": scale, "show-scores": 0, "show-outlines": 0, "opacity": 1, **controls}
    wanted = "#" + "&".join(f"{name}={value}" for name, value in state.items())
    page.evaluate("(wanted) => { location.hash = wanted; dispatchEvent(new Event('hashchange')); }", wanted)
    pixels = drawn(page)
    rows, columns = np.indices(pixels.shape[:2]) + 0.5
    return pixels, x + (columns - pixels.shape[1] / 2) / scale, y + (rows - pixels.shape[0] / 2) / scale


def error_from_the_slide(pixels, x, y, scale):
    box = x[0, 0] - 0.5 / scale, y[0, 0] - 0.5 / scale, x[0, -1] + 0.5 / scale, y[-1, 0] + 0.5 / scale
    wanted = PADDED.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR, [edge + 1200 for edge in box])
    on_slide = (x > 9) & (x < PIXELS.shape[1] - 9) & (y > 9) & (y < PIXELS.shape[0] - 9)
    return np.abs(pixels - np.asarray(wanted))[on_slide].mean()


def rows_of(page):
    return [row.strip() for row in page.locator("td.slide > a, td.slide > span").all_inner_texts()]


def test_the_overlay_and_the_tissue_are_in_place_at_every_zoom(viewing, page):
    page.goto(f"{viewing.address}{URL}/view")
    assert (page.inner_text("h1"), page.inner_text("#label")) == (NAME, "tumor")
    scores = np.zeros((40, 40))
    for row in read_csv(viewing.out / NAME / "patches.csv"):
        scores[int(row["y"]) // 64, int(row["x"]) // 64] = float(row["score_tumor"])
    for scale in (0.25, 0.5, 1, 2, 4):
        place = LESION.x + LESION.radius * (scale > 1), LESION.y + 0.1 / scale, scale
        (bare, x, y), (tinted, _, _) = look(page, *place), look(page, *place, **{"show-scores": 1})
        assert error_from_the_slide(bare, x, y, scale) < min(5, error_from_the_slide(bare, x + 2 / scale, y, scale))
        is_tinted, reach = (tinted != bare).any(axis=2), np.hypot(x - LESION.x, y - LESION.y)
        under = scores[(y // 64).astype(int).clip(0, 39), (x // 64).astype(int).clip(0, 39)]
        assert is_tinted[reach < LESION.radius - 32].mean() > 0.97
        assert is_tinted[under >= 0.5].mean() > 0.995
        assert is_tinted[under < 0.25].mean() < 0.005
        length, unit = page.inner_text("#length").split()
        microns = float(length) * {"µm": 1, "mm": 1000}[unit]
        assert page.locator("#bar").bounding_box()["width"] == pytest.approx(microns / MPP * scale, abs=1)
        assert page.inner_text("#magnification").startswith(f"{10 * scale:g}×")
    (bare, x, y), (grey, _, _) = look(page, 1150, 850, 0.25), look(page, 1150, 850, 0.25, **{"show-left-out": 1})
    is_grey = (grey != bare).any(axis=2)
    assert is_grey[(x > 0) & (x < 128) & (y > 0) & (y < 128)].all()
    assert not is_grey[np.hypot(x - 1150, y - 850) < 400].any()


def test_a_click_or_a_key_centres_and_outlines_a_region(viewing, page):
    page.goto(f"{viewing.address}{URL}/view")
    result = Result.stored(viewing.out / NAME)
    assert result.largest_region_mm == pytest.approx(0.4, abs=0.13)
    assert f"{result.largest_region_mm:.2f}\xa0mm" in page.inner_text("#extent")
    assert "tumor from 0.5" in page.inner_text("#answer")

    def outline():
        pixels = drawn(page)
        green = np.argwhere((np.abs(pixels - (0, 224, 90)) < 8).all(axis=2))
        return (green.min(axis=0) + green.max(axis=0)) / 2 - np.array(pixels.shape[:2]) / 2 if len(green) else None

    assert outline() is None
    page.locator("#spots button").first.click()
    assert outline() == pytest.approx([0, 0], abs=12)
    assert page.evaluate("() => [camera.x, camera.y]") == pytest.approx([LESION.x, LESION.y], abs=48)
    for key, number in (("n", 1), ("p", 0), ("3", 2)):
        page.keyboard.press(key)
        assert outline() == pytest.approx([0, 0], abs=12)
        assert page.get_attribute("#spots [aria-current=true]", "data-spot") == str(number)
    page.locator("#map").click(position={"x": 85, "y": 20})
    assert page.evaluate("() => [camera.x, camera.y]") == pytest.approx([1150, 270], abs=25)


def test_gestures_and_controls_agree_with_the_view_after_back_and_forward(viewing, page):
    page.goto(f"{viewing.address}/?show=positive")
    follow(page.get_by_role("link", name=NAME))
    fitted = page.evaluate("() => camera.scale")
    page.click("#zoom-in")
    page.mouse.move(600, 400)
    page.mouse.wheel(0, -100)
    wait_for(lambda: page.evaluate("() => camera.scale") == pytest.approx(2 * 1.25 * fitted))
    before = page.evaluate("() => camera.x")
    page.mouse.down()
    page.mouse.move(650, 400)
    page.mouse.up()
    assert page.evaluate("() => camera.x") == pytest.approx(before - 50 / (2.5 * fitted))
    page.fill("#opacity", "0.2")
    page.check("#show-left-out")
    left = drawn(page)
    follow(page.locator("#back"))
    expect(page.locator("#filters [aria-current=true]")).to_contain_text("Positive")
    page.go_back()
    assert (page.input_value("#opacity"), page.is_checked("#show-left-out")) == ("0.2", True)
    assert np.abs(drawn(page) - left).mean() < 1
    page.go_forward()
    page.get_by_role("link", name="All").click()
    page.fill("[name=q]", "cold")
    wait_for(lambda: rows_of(page) == ["cold"])
    page.go_back()
    wait_for(lambda: (rows_of(page), page.input_value("[name=q]")) == ([NAME], ""))
    page.go_forward()
    wait_for(lambda: (rows_of(page), page.input_value("[name=q]")) == (["cold"], "cold"))


def test_downloads_are_named_after_the_slide_and_errors_are_pages(viewing, page):
    page.goto(f"{viewing.address}/slides/cold/view")
    assert (page.locator("#extent").count(), page.locator("#spots li").count()) == (0, 4)
    for title, name in (("For QuPath", "patches.geojson"), ("Patch table", "patches.csv"), ("Heatmap", "heatmap.png")):
        with page.expect_download() as download:
            page.get_by_role("link", name=title).click()
        assert download.value.suggested_filename == f"cold.{name}"
        assert download.value.path().read_bytes() == (viewing.out / "cold" / name).read_bytes()
    for path, status in (("/slides/absent/view", 404), ("/nowhere", 404), ("/?since=soon", 422), ("/cases.csv", 404)):
        assert page.goto(viewing.address + path).status == status
        expect(page.get_by_role("link", name="Worklist")).to_be_visible()


def test_the_offline_report_shows_the_top_region_at_full_resolution(viewing, page, tmp_path):
    page.context.set_offline(True)
    page.goto(shutil.copy(viewing.out / NAME / "report.html", tmp_path / "alone.html").as_uri())
    first = page.locator(".patch img").first
    x, y, side, _ = map(round, page.evaluate("() => scene.spots[0].close_up.box"))
    shown = Image.open(io.BytesIO(base64.b64decode(first.get_attribute("src").partition(",")[2])))
    assert first.bounding_box()["width"] == shown.width == side == 3 * 64
    assert np.abs(np.asarray(shown, int) - PIXELS[y : y + side, x : x + side]).mean() < 4
    assert np.hypot(x + side / 2 - LESION.x, y + side / 2 - LESION.y) < LESION.radius
    assert error_from_the_slide(*look(page, x + side / 2, y + side / 2, 4), 4) < 12
    assert page.locator(".patch").count() >= 4


def test_a_review_is_kept_beside_the_result_and_its_note_stays_text(lab, station, page):
    station.drop(lab.slide(13), "a.svs")
    station.drop(lab.slide(12), "b.svs")
    before = (station.out / "a" / "result.json").read_bytes()
    page.goto(f"{station.address}/slides/a/view")
    page.get_by_label("Note").press_sequentially("n h")
    assert page.is_checked("#show-scores")
    page.get_by_label("Note").fill(HOSTILE)
    page.get_by_label("Your name").fill("Zoë")
    page.get_by_label("Your name").press("Enter")
    page.get_by_role("button", name="Correct to normal").click()
    expect(page.locator("#history li")).to_have_text([re.compile(f"Corrected to normal.*Zoë.*{HOSTILE}", re.S)])
    follow(page.locator("#next"))
    page.get_by_role("button", name="Agree: normal").click()
    expect(page.locator("#history")).to_contain_text(re.compile("Agreed: normal.*Zoë", re.S))
    follow(page.locator("#next"))
    expect(page.locator("#filters")).to_contain_text("Not yet reviewed 0")
    assert f"Corrected to normal, Zoë: {HOSTILE}" in page.inner_text("table")
    with page.expect_download() as download:
        page.get_by_role("link", name="label sheet").click()
    rows = [(row["slide_id"], row["label"], row["verdict"], row["note"]) for row in read_csv(download.value.path())]
    assert rows == [("a", "normal", "corrected", HOSTILE), ("b", "normal", "agreed", "")]
    assert (station.out / "a" / "result.json").read_bytes() == before


def test_a_review_keeps_its_meaning_when_another_model_gives_another_answer(lab, station, page, tmp_path):
    for name, number, label in (("seen", 12, "normal"), ("missed", 14, "tumor")):
        station.drop(lab.slide(number), f"{name}.svs")
        station.client.post(f"/slides/{name}/reviews", json={"label": label}).raise_for_status()
    page.goto(f"{station.address}/slides/seen/view")
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    cli("mil-infer", station.slides, "--model", eager, "--out", station.out)
    page.get_by_role("button", name="Correct to tumor").click()
    expect(page.locator("#review output")).to_contain_text("scored again, as tumor")
    page.reload()
    expect(page.locator("#history li")).to_have_text([re.compile("Agreed: normal.*now says tumor", re.S)])
    page.goto(station.address)
    expect(page.locator(".positive-row")).to_contain_text(
        re.compile("seen.*Agreed: normal.*the model now says tumor", re.S)
    )
    expect(page.locator(".done-row")).to_contain_text(re.compile("missed.*Corrected to tumor", re.S))
    follow(page.get_by_role("link", name="seen"))
    page.get_by_role("button", name="Correct to normal").click()
    expect(page.locator("#history li").first).to_contain_text("Corrected to normal")
    assert "Not yet reviewed <b>0</b>" in station.client.get("/").text


def test_an_open_page_neither_shows_nor_reviews_the_slide_that_took_its_id(lab, station, page):
    station.drop(lab.slide(12), "a.svs")
    page.goto(f"{station.address}/slides/a/view")
    drawn(page)
    shutil.rmtree(station.out / "a")
    station.drop(lab.slide(14), "a.svs")
    assert Result.stored(station.out / "a").label == "normal"
    page.evaluate("() => tiles.known.clear()")
    page.keyboard.press("c")
    expect(page.locator("#viewer-note")).to_contain_text("another slide has this id")
    page.get_by_role("button", name="Correct to tumor").click()
    expect(page.locator("#review output")).to_contain_text("another slide has this id")
    assert station.client.get("/slides/a/reviews").json() == []


def test_a_slide_that_is_damaged_moved_or_replaced_is_never_shown_wrongly(lab, station, page):
    station.drop(lab.slide(13), "a.svs")

    def absence():
        page.goto("about:blank")
        page.goto(f"{station.address}/slides/a/view")
        assert drawn(page).std() > 20
        return "".join(page.locator("#absence").all_inner_texts())

    assert absence() == ""
    damage_tile(station.slides / "a.svs", 1, 1)
    page.evaluate("() => tiles.known.clear()")
    page.keyboard.press("c")
    expect(page.locator("#viewer-note")).to_contain_text("grey squares are not shown")
    shutil.copyfile(lab.slide(12), station.slides / "a.svs")
    assert "Another scan has taken" in absence()
    (station.slides / "a.svs").unlink()
    assert "moved away" in absence()
    page.keyboard.press("c")
    assert drawn(page)[300:380, 430:510].std() > 20


def test_a_result_of_format_1_is_listed_shown_and_reviewed(shared, tmp_path, page):
    released = shared / "released" / "format-1"
    shutil.copytree(released / "results", tmp_path / "out", copy_function=shutil.copyfile)
    for folder in (tmp_path / "out", tmp_path / "out" / "unseen"):
        folder.chmod(0o755)
    with serving(released / "model.mil", tmp_path) as station:
        page.goto(station.address)
        expect(page.locator("#rows .positive")).to_have_text("tumor")
        follow(page.get_by_role("link", name="unseen"))
        expect(page.locator("#absence")).to_contain_text("earlier version")
        page.wait_for_function("() => document.getElementById('stored-heatmap').naturalWidth > 0")
        page.get_by_role("button", name="Agree").click()
        expect(page.locator("#history")).to_contain_text("Agreed")
        assert "threshold" in station.client.get("/results.csv").text
    shutil.copy(released / "unseen.svs", station.slides)
    stored = tmp_path / "out" / "unseen" / "result.json"
    stamp = legacy.stamp(source_of(station.slides / "unseen.svs"), SlideOptions(), "openvino", "fp32")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"input_hash": stamp}))  # as if scored from there
    with serving(released / "model.mil", tmp_path) as station:
        page.goto(f"{station.address}/slides/unseen/view")
        page.keyboard.press("n")
        assert drawn(page).std() > 20
        assert (page.locator("#absence").count(), page.inner_text("#spots li >> nth=0").count("mm")) == (0, 2)


def test_the_worklist_groups_orders_filters_and_counts(lab, tmp_path, page):
    bundle = edited_bundle(lab, tmp_path / "m.mil", note="For tests.")
    with serving(bundle, tmp_path) as station:
        page.goto(station.address)
        expect(page.locator("#empty")).to_contain_text(str(station.slides))
        group_cases(bundle, Output(station.out), Grouping(by_folder=True), [station.slides])
        for number, name in ((14, "P1/x"), (13, "P2/b"), (12, "P2/a"), (16, "P3/old"), (10, "P4/unsure")):
            station.drop(lab.slide(number), f"{name}.svs")
        (tmp_path / "junk").write_bytes(b"x")
        station.drop(tmp_path / "junk", "P5/broken.svs")
        for name, changes in {
            "old": {"scored_at": (datetime.now().astimezone() - timedelta(30)).isoformat()},
            "unsure": {"quality": {"needs_review": True, "reasons": ["a doubt"], "distance": 0, "distance_limit": 1}},
        }.items():
            path = station.out / name / "result.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        wait_for(lambda: rows_of(page) == ["b", "a", "broken", "unsure", "x", "old"] and page.is_visible(".flag"))
        assert re.match(r"Case P2: tumor 1 of 2 slides positive", page.locator(".case").first.inner_text())
        assert page.inner_text("#filters").split("\n") == [
            *("All 6", "Positive 1", "Needs review 1", "Failed 1", "Not yet reviewed 5")
        ]
        for name in ("a", "b"):
            shown = page.inner_text(f"[data-key='slide {name}'] .number")
            assert shown == f"{Result.stored(station.out / name).probabilities['tumor']:.3f}"
        assert "▲" in page.evaluate(
            "() => getComputedStyle(document.querySelector('td .positive'), '::before').content"
        )
        assert page.inner_text(".failed") == "✖ Failed"
        assert "Last 5 scored: 20% positive, 20% flagged" in page.inner_text("#drift")
        looks = "(each) => getComputedStyle(each).backgroundColor"
        assert page.locator(".flag").evaluate(looks) != page.locator(".note").evaluate(looks)
        page.wait_for_function("() => document.querySelector('td img').naturalWidth > 0")
        for link, wanted in (("Positive", ["b"]), ("Needs review", ["unsure"]), ("Failed", ["broken"])):
            page.get_by_role("link", name=link).click()
            wait_for(lambda wanted=wanted: rows_of(page) == wanted)
        page.get_by_role("link", name="Not yet reviewed").click()
        expect(page.locator("#filters [aria-current=true]")).to_contain_text("Not yet")
        page.get_by_role("link", name="7 days").click()
        wait_for(lambda: rows_of(page) == ["b", "a", "unsure", "x"])
        page.fill("[name=q]", "p2")
        wait_for(lambda: rows_of(page) == ["b", "a"])
        page.set_viewport_size({"width": 600, "height": 800})
        assert page.locator("[data-key='slide a'] .label").bounding_box()["height"] < 25
        assert "P2,tumor,tumor,,1 of 2 slides positive" in station.client.get("/cases.csv").text


def test_the_worklist_updates_keeps_focus_and_says_what_is_wrong(lab, tmp_path, page):
    with serving(lab.bundle, tmp_path) as station:
        write_svs(station.slides / "bare.svs", draw_tissue(12, 1024, 768), mpp=None)
        write_svs(station.slides / "glass.svs", np.full((512, 512, 3), GLASS, np.uint8))
        (station.slides / "cut.svs").write_bytes(lab.slide(14).read_bytes()[:9000])
        station.settle()
        page.goto(station.address)
        bare, glass, cut = (page.locator(f"[data-key='slide {name}']") for name in ("bare", "glass", "cut"))
        assert "Enter the µm/px" in bare.inner_text() and "--mpp" not in bare.inner_text()
        assert "Look at the glass" in glass.inner_text()
        assert "Copy it from the scanner again" in cut.inner_text()
        with page.expect_download():
            page.get_by_role("link", name="results.csv").click()
        page.evaluate("() => { window.isSamePage = true; }")
        bare.get_by_label("µm/px").press_sequentially("1.")
        station.drop(lab.slide(13), "new.svs")
        wait_for(lambda: rows_of(page)[0] == "new")
        page.keyboard.type("0\n")
        expect(bare.locator(".label")).to_have_text("normal")
        assert (Result.stored(station.out / "bare").mpp, page.evaluate("() => isSamePage")) == (1, True)

        shutil.copyfile(lab.slide(14), station.slides / "cut.svs")
        cut.get_by_role("button", name="Retry").click()
        expect(cut.locator(".label")).to_have_text("normal")
        glass.get_by_role("button", name="Dismiss").click()
        expect(page.locator("#filters")).to_contain_text("Failed 0")
        assert sorted(rows_of(page)) == ["bare", "cut", "new"]
        page.get_by_role("link", name="Dismissed").click()
        glass.get_by_role("button", name="Put back").click()
        expect(page.locator("#filters")).to_contain_text("Failed 1")

        station.slides.rename(tmp_path / "gone")
        expect(page.locator("#notices")).to_contain_text("scan folder cannot be read")
        assert page.is_hidden("#stale")
    expect(page.locator("#stale")).to_contain_text("This list is stale")


def test_a_scale_typed_with_a_decimal_comma_is_that_scale(station, page):
    write_svs(station.slides / "bare.svs", draw_tissue(12, 1024, 768), mpp=None)
    station.settle()
    page.goto(station.address)
    for typed, said in (("half", "Not saved"), ("50", "First check that µm/px"), ("0,5", "normal")):
        page.get_by_label("µm/px").fill("")
        page.keyboard.type(f"{typed}\n")
        expect(page.locator("#rows")).to_contain_text(said)
    assert Result.stored(station.out / "bare").mpp == 0.5


def test_a_slides_page_tells_it_from_its_namesake_and_leads_to_its_case_alone(lab, station, page):
    group_cases(lab.bundle, Output(station.out), Grouping(by_folder=True), [station.slides])
    for number, name in ((12, "P1/HE"), (14, "P10/HE"), (16, "P1/other")):
        station.drop(lab.slide(number), f"{name}.svs")
    station.client.post("/slides/other/reviews", json={"label": "tumor"}).raise_for_status()
    station.client.get("/reviews.csv")  # which waits until the cases are read
    page.goto(f"{station.address}/slides/HE/view")
    assert page.inner_text("#origin").startswith("P1/HE.svs, scored 20")
    assert "By review. The model: normal" in page.inner_text("#answer")
    follow(page.get_by_role("link", name="P1"))
    assert rows_of(page) == ["HE", "other"]
    assert re.match("Case P1: tumor 1 of 2 slides positive .*The model: normal", page.inner_text(".case"))
    page.get_by_role("link", name="Case P1").click()
    wait_for(lambda: len(rows_of(page)) == 3)


def test_a_regions_number_shows_at_the_edge_of_the_view(viewing, page):
    page.goto(f"{viewing.address}{URL}/view")
    x, y = min(page.evaluate("() => scene.spots[0].rings[0]"), key=sum)
    height, width = drawn(page).shape[:2]
    pixels, _, _ = look(page, x + width / 2 - 1, y + height / 2 - 1, 1, **{"show-outlines": 1})
    assert (pixels[6:17, 6:17] == (0x10, 0x15, 0x1D)).all(axis=2).mean() > 0.4


def test_the_pages_work_behind_the_token(lab, tmp_path, page):
    with serving(lab.bundle, tmp_path, token="sesame") as station:
        station.drop(lab.slide(13), "a.svs")
        page.goto(station.address.replace("//", "//anyone:sesame@"))
        expect(page.locator("#updated")).to_contain_text("Updated")
        page.fill("[name=q]", "a")
        follow(page.get_by_role("link", name="a", exact=True))
        page.get_by_role("button", name="Agree").click()
        expect(page.locator("#history")).to_contain_text("Agreed")
        assert drawn(page).std() > 20 and page.is_hidden("#viewer-note")


def test_a_click_on_a_piece_shows_it_in_the_viewer_and_in_the_report(station, page, tmp_path_factory):
    station.drop(write_pieces(tmp_path_factory.mktemp("pieces") / "cores.svs", [3]), "cores.svs")
    result = wait_for(lambda: Result.stored(station.out / "cores"))
    for address in (f"{station.address}/slides/cores/view", (station.out / "cores" / "report.html").as_uri()):
        page.goto(address)
        assert page.inner_text("#pieces-answer") == "1 of 4 pieces positive"
        assert page.locator("#pieces button").count() == 4
        page.locator("#pieces button:has(.label.positive)").click()
        drawn(page)
        x, y, width, height = next(piece.box for piece in result.pieces if piece.label == "tumor")
        assert page.evaluate("() => [camera.x, camera.y]") == pytest.approx([x + width / 2, y + height / 2], abs=1)
        assert x > 1280 and y > 960
    page.goto(station.address)
    expect(page.locator("table")).to_contain_text("1 of 4 pieces positive")


def test_a_key_or_a_button_that_is_pressed_twice_acts_once(lab, station, page):
    for name in "xy":
        (station.slides / f"{name}.svs").write_bytes(name.encode())
    station.drop(lab.slide(12), "a.svs")
    page.goto(f"{station.address}/slides/a/view")
    page.get_by_label("Note").fill("lower edge")
    page.get_by_role("button", name="Agree").focus()
    for _ in range(2):
        page.keyboard.press("Enter")
        expect(page.locator("#history li")).to_have_text([re.compile("lower edge")])
    page.goto(station.address)
    page.get_by_role("button", name="Dismiss").first.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("#filters")).to_contain_text("Failed 1")
        page.get_by_role("button", name="Dismiss").hover()
    assert "Failed <b>1</b>" in station.client.get("/").text
    assert len(station.client.get("/slides/a/reviews").json()) == 1


def test_a_stale_page_keeps_its_note_and_can_settle_a_disagreement_or_withdraw(lab, tmp_path, page):
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        station.drop(lab.slide(12), "P1/a.svs")
        station.drop(lab.slide(12).parent.parent / "labels.csv", "P1/broken.svs")
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{station.address}/slides/a/view")
        station.review("a", "tumor", reviewer="R1")
        page.get_by_label("Note").fill("reactive")
        page.get_by_role("button", name="Agree").click()
        expect(page.locator("#review output")).to_contain_text("R1 has reviewed it meanwhile (Corrected to tumor)")
        page.reload()
        follow(page.get_by_role("button", name="Agree"))
        assert "reviewers disagree" in page.inner_text("#answer") and "reactive" in page.inner_text("#history")
        page.get_by_label("settles it").check()
        follow(page.get_by_role("button", name="Agree"))
        assert "Confirmed as normal" in page.inner_text("#standing")
        page.goto(station.address)
        page.get_by_label("Reason").fill("scanned again")
        page.get_by_role("button", name="Withdraw from P1").click()
        expect(page.locator(".case")).to_contain_text("Case P1: normal 0 of 1 slide positive, 1 withdrawn")
        page.get_by_role("button", name="Restore to P1").click()
        expect(page.locator(".case")).to_contain_text("Case P1: no answer")
