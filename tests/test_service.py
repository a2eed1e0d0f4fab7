"""The watch folder, the HTTP service, and the pages in a browser."""

import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import CancelledError
from contextlib import closing

import httpx2
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import sync_playwright

import soak
from helpers import cli, program, read_csv, wait_for
from mil_engine import Result, Scorer
from mil_engine.outputs.folder import Output
from mil_engine.patching import colours
from mil_engine.service.app import Access, Metrics, create_app
from mil_engine.service.jobs import Jobs
from mil_engine.service.watch import Watcher


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    return tmp_path / "slides"


@pytest.fixture
def jobs(lab, tmp_path):
    metrics, finished = Metrics(), []
    with closing(
        Jobs(Scorer(lab.bundle), Output(tmp_path / "out"), 2, lambda r: (metrics.count(r), finished.append(r)))
    ) as queue:
        queue.metrics, queue.finished = metrics, finished
        yield queue


def client_of(jobs, slides, **access):
    return TestClient(create_app(jobs, slides, jobs.metrics, Access(**access)), base_url="http://127.0.0.1")


def settle(watcher):
    watcher.poll()
    wait_for(lambda: not watcher.jobs.unfinished())
    return [(result.slide_id, result.label) for result in watcher.jobs.finished]


def test_a_slide_is_scored_when_still_and_again_when_changed(lab, jobs, slides):
    content, watcher = lab.slide(13).read_bytes(), Watcher([slides], jobs, settle=3600)
    (slides / "a.svs").write_bytes(content[:9000])
    (slides / "b.svs.part").write_bytes(content)
    assert settle(watcher) == []
    watcher.settle = 0
    assert settle(watcher) == settle(watcher) == [("a", None)]
    (slides / "a.svs").write_bytes(content)
    assert settle(watcher)[1:] == [("a", "tumor")]
    (slides / "b.svs.part").rename(slides / "b.svs")
    assert settle(watcher)[2:] == [("b", "tumor")]
    wait_for(lambda: [row["label"] for row in read_csv(jobs.output.folder / "results.csv")] == ["tumor"] * 2)


def test_a_reused_name_costs_no_result_and_a_half_copied_file_leaves_no_row(lab, jobs, slides):
    watcher, first = Watcher([slides], jobs, settle=0), lab.slide(12).read_bytes()
    for content in (first, first[:9000], first, lab.slide(13).read_bytes()):
        (slides / "a.svs").write_bytes(content)
        settle(watcher)
        if content == first:
            assert [result.slide_id for result in jobs.table.results()] == ["a"]
    assert settle(watcher) == [("a", "normal"), ("a~2", None), ("a", "normal"), ("a~2", "tumor")]


def test_after_a_restart_new_slides_come_first_and_old_ones_are_only_checked(lab, jobs, slides):
    for number in range(3):
        shutil.copy(lab.slide(number), slides / f"{number}.svs")
    list(jobs.scorer.score_many([slides], jobs.output.folder))
    shutil.copy2(lab.slide(5), slides / "1.svs")
    shutil.copy(lab.slide(3), slides / "z.svs")
    watcher, handed, submit = Watcher([slides], jobs, settle=0), [], jobs.submit
    jobs.submit = lambda source: handed.append(source.slide_id) or submit(source)
    wait_for(lambda: len(settle(watcher)) >= 2)
    assert handed == ["z", "1"]
    assert sorted(name for name, _ in settle(watcher)) == ["1~2", "z"]


def test_a_folder_that_vanishes_is_reported_once_and_watched_again(lab, jobs, slides, monkeypatch):
    watcher, said = Watcher([slides], jobs, settle=0), []
    monkeypatch.setattr("mil_engine.service.watch.log.warning", lambda message, *_: said.append(message))
    slides.rmdir()
    assert settle(watcher) == settle(watcher) == []
    assert ["cannot be read" in message for message in said] == [True]
    slides.mkdir()
    shutil.copy(lab.slide(13), slides / "a.svs")
    assert settle(watcher) == [("a", "tumor")]


def test_each_of_two_submitted_namesakes_gets_the_address_of_its_own_result(lab, jobs, slides):
    client, urls = client_of(jobs, slides), []
    for number in (12, 13):
        (slides / str(number)).mkdir()
        shutil.copy(lab.slide(number), slides / str(number) / "HE.svs")
        urls.append(client.post("/slides", json={"slide": f"{number}/HE.svs"}).json()["url"])
    assert [wait_for(lambda url=url: client.get(url).json()["result"])["label"] for url in urls] == ["normal", "tumor"]


def test_closing_stops_the_search_for_tissue(lab, monkeypatch):
    scorer, classify, calls = Scorer(lab.bundle), colours.classify, []

    def closing_meanwhile(*given):
        calls.append(scorer._closing.set())
        return classify(*given)

    monkeypatch.setattr(colours, "classify", closing_meanwhile)
    monkeypatch.setattr(colours, "BAND_ROWS", 1)
    with pytest.raises(CancelledError):
        scorer.score(lab.slide(12))
    assert len(calls) == 1


def test_a_slide_of_several_files_changes_with_any_of_them(slides):
    from mil_engine.inputs.discover import source_of

    (slides / "a").mkdir()
    (slides / "a.mrxs").touch()
    before = source_of(slides / "a.mrxs").fingerprint()
    (slides / "a" / "Data0001.dat").touch()
    assert source_of(slides / "a.mrxs").fingerprint() != before


def test_soak_with_two_processes_slow_writers_reused_names_broken_files_and_kills(lab, tmp_path):
    found = soak.run(lab.bundle, tmp_path, slides=16, kills=3, seed=0)
    assert found["faults"] == []
    assert (found["good"] + found["bad"], found["kills"]) == (16, 3)


def test_submit_poll_fetch(lab, jobs, slides):
    shutil.copy(lab.slide(13), slides / "a #1.svs")
    client = client_of(jobs, slides)
    answer = client.post("/slides", json={"slide": "a #1.svs"})
    assert answer.status_code == 202
    url = answer.json()["url"]
    assert wait_for(lambda: client.get(url).json()["result"])["label"] == "tumor"
    assert client.get(f"{url}/heatmap.png").content == (jobs.output.folder / "a #1" / "heatmap.png").read_bytes()
    assert [job["status"] for job in client.get("/slides").json()] == ["ok"]
    assert 'slidemil_slides_total{status="ok"} 1.0' in client.get("/metrics").text
    assert "tumor" in client.get("/results.csv").text
    assert "/slides/{slide_id}" in client.get("/openapi.json").json()["paths"]
    assert client.get("/health").json() == {"status": "ok"}


def test_a_full_queue_answers_429(lab, jobs, slides, monkeypatch):
    release, infer = threading.Event(), jobs.scorer.models[0].answer
    monkeypatch.setattr(jobs.scorer.models[0], "answer", lambda *given: release.wait(60) and infer(*given))
    client = client_of(jobs, slides)
    for name in "abc":
        shutil.copy(lab.slide(12), slides / f"{name}.svs")
    assert [client.post("/slides", json={"slide": f"{name}.svs"}).status_code for name in "abac"] == [
        202,
        202,
        202,
        429,
    ]
    release.set()
    wait_for(lambda: not jobs.unfinished())
    assert client.post("/slides", json={"slide": "c.svs"}).status_code == 202


def test_nothing_outside_the_folders_is_read(lab, jobs, slides, tmp_path):
    shutil.copy(lab.slide(12), tmp_path / "private.svs")
    (slides / "link.svs").symlink_to(tmp_path / "private.svs")
    (tmp_path / "result.json").write_text("secret")
    client = client_of(jobs, slides)
    names = "../private.svs", str(tmp_path / "private.svs"), "link.svs", "absent.svs", "a\0.svs"
    assert [client.post("/slides", json={"slide": name}).status_code for name in names] == [403, 403, 403, 404, 400]
    assert {
        client.get(f"/slides/{path}").status_code for path in ("%2e%2e/result.json", "..%2f/result.json", "%2e%2e")
    } == {404}
    assert settle(Watcher([slides], jobs, 0, confined=True)) == []


def test_host_origin_and_token(jobs, slides, lab):
    client = client_of(jobs, slides)
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400
    assert (
        client.post("/slides", json={"slide": "a"}, headers={"Origin": "http://elsewhere.example"}).status_code == 403
    )
    assert client.get("/", headers={"Origin": "null"}).status_code == 403
    assert client.get("/", headers={"Origin": "http://127.0.0.1"}).status_code == 200
    assert client.post("/slides", content=b"x" * 20_000).status_code == 413
    locked = client_of(jobs, slides, token="sesame")
    assert [locked.get(path).status_code for path in ("/", "/metrics", "/slides", "/health")] == [401, 401, 401, 200]
    assert locked.get("/", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert locked.get("/", headers={"Authorization": "Bearer sesame"}).status_code == 200
    assert locked.get("/", auth=("anyone", "sesame")).status_code == 200
    assert "token" in cli("mil-serve", "--model", lab.bundle, "--slides", slides, "--host", "0.0.0.0", status=2).stderr


def test_worklist_and_report_in_a_browser(lab, slides, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    name = "<b>case 7"
    shutil.copy(lab.slide(13), slides / f"{name}.svs")
    (slides / "broken.svs").write_bytes(b"x")
    command = [
        program("mil-serve"),
        "--model",
        lab.bundle,
        "--slides",
        slides,
        "--out",
        tmp_path / "out",
        "--port",
        "0",
    ]
    with (
        subprocess.Popen([*command, "--watch", "--settle", "0.1"], stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as tool,
    ):
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            wait_for(lambda: Result.stored(tmp_path / "out" / name) and Result.stored(tmp_path / "out" / "broken"))
            wait_for(lambda: all(job["result"] for job in httpx2.get(f"{address}/slides", trust_env=False).json()))
            page, faults = tool.chromium.launch(executable_path=chromium).new_page(), []
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on("console", lambda message: faults.append(message.text))
            page.goto(address)
            assert "not a readable slide" in page.inner_text("table")
            page.wait_for_function("() => document.querySelector('td img').naturalWidth > 0")
            page.screenshot(path=tmp_path / "worklist.png")
            page.get_by_role("link", name=name).click()
            assert (page.inner_text("h1"), page.inner_text("#label")) == (name, "tumor")

            page.goto((tmp_path / "out" / name / "report.html").as_uri())
            page.fill("#opacity", "0.2")
            assert page.evaluate("() => getComputedStyle(scores).opacity") == "0.2"
            fitted = page.locator("#scores").bounding_box()
            page.click("#zoom-in")
            page.mouse.move(600, 400)
            page.mouse.wheel(0, -100)
            wait_for(
                lambda: page.locator("#scores").bounding_box()["width"] == pytest.approx(1.5 * 1.25 * fitted["width"])
            )
            before = page.locator("#scores").bounding_box()["x"]
            page.mouse.down()
            page.mouse.move(650, 400)
            page.mouse.up()
            assert page.locator("#scores").bounding_box()["x"] == pytest.approx(before + 50)
            page.check("#show-left-out")
            assert page.is_visible("#left-out")
            page.screenshot(path=tmp_path / "report.png", full_page=True)
            assert (page.locator(".patch").count(), faults) == (8, [])
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
