"""The watch folder and the HTTP service."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest
from fastapi.testclient import TestClient

import soak
from helpers import cli, program, read_csv, wait_for
from mil_engine import Result, Scorer
from mil_engine.core.errors import DeviceLostError
from mil_engine.outputs.folder import Output
from mil_engine.patching import colours
from mil_engine.records.changes import Changes
from mil_engine.service.app import Access, create_app
from mil_engine.service.jobs import Jobs
from mil_engine.service.metrics import Metrics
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
    (slides / "b.svs.part").write_bytes(lab.slide(15).read_bytes())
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
            assert [path.name for path in jobs.output.folder.glob("*/scan.json")] == ["scan.json"]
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


def test_soak_with_a_service_and_a_command_slow_writers_reused_names_broken_files_and_kills(lab, tmp_path):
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
    for number, name in enumerate("abc"):
        shutil.copy(lab.slide(number), slides / f"{name}.svs")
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


def test_submissions_at_one_moment_do_not_overfill_the_queue(lab, jobs, slides, monkeypatch):
    release, together, claim = threading.Event(), threading.Barrier(5), jobs.scorer.claim
    monkeypatch.setattr(jobs.scorer.models[0], "prepare", lambda *_: release.wait(60))
    monkeypatch.setattr(jobs.scorer, "claim", lambda *given: (together.wait(60), claim(*given))[1])
    client = client_of(jobs, slides)
    for name in "abcde":
        shutil.copy(lab.slide(12), slides / f"{name}.svs")
    with ThreadPoolExecutor(5) as pool:
        statuses = sorted(
            pool.map(lambda name: client.post("/slides", json={"slide": f"{name}.svs"}).status_code, "abcde")
        )
    release.set()
    assert statuses == [202, 202, 429, 429, 429]


def test_what_a_killed_writer_left_is_cleared_by_the_next(lab, scorer, tmp_path):
    scorer.score(lab.slide(12), tmp_path)
    for number, name in enumerate(("slide_12", "begun")):
        Changes(tmp_path).add(name)
        (tmp_path / name / ".0.partial").mkdir(parents=True)
        scorer.score(lab.slide(number), tmp_path)
        assert not list(tmp_path.glob("*/.*.partial"))
    assert not (tmp_path / "begun").exists()


def test_a_lost_gpu_fails_the_health_check_and_no_slide(lab, tmp_path, slides, monkeypatch):
    def lost(*_):
        raise DeviceLostError("the GPU is lost")

    jobs = Jobs(Scorer(lab.bundle), Output(tmp_path / "out"), 9, print)
    jobs.metrics = Metrics()
    monkeypatch.setattr(jobs.scorer.backend.encoder, "encode", lost)
    shutil.copy(lab.slide(12), slides / "a.svs")
    client = client_of(jobs, slides)
    client.post("/slides", json={"slide": "a.svs"})
    assert wait_for(lambda: client.get("/health").json().get("problems")) == [
        "the GPU is lost, and the service is ending"
    ]
    assert client.get("/health").status_code == client.post("/slides", json={"slide": "a.svs"}).status_code == 503
    with pytest.raises(DeviceLostError):
        jobs.close()


@pytest.mark.parametrize("command", ["serve", "infer"])
def test_a_lost_gpu_ends_the_process_with_one_line(lab, tmp_path, slides, command):
    script = f"""
from mil_engine.cli.{command} import main
from mil_engine.core.errors import DeviceLostError
from mil_engine.scoring.model import Model
def lost(*_):
    raise DeviceLostError("the GPU is lost; start again")
Model.answer = lost
main()"""
    for number in range(5):
        shutil.copy(lab.slide(number), slides)
    given = ["--slides", slides, "--port", "0"] if command == "serve" else [slides]
    given += ["--watch", "--settle", "0.1", "--model", lab.bundle, "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", script, *given], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("\nError: the GPU is lost; start again\n")
    assert done.stderr.count("GPU is lost") == 1 and "Traceback" not in done.stderr
    assert not list((tmp_path / "out").glob("*/result.json"))


def test_a_review_survives_a_kill_and_sigterm_ends_the_service_cleanly(lab, slides, tmp_path):
    shutil.copy(lab.slide(13), slides / "a.svs")
    given = "--model", lab.bundle, "--slides", slides, "--out", tmp_path / "out", "--port", "0", "--watch"
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
        with subprocess.Popen(
            [program("mil-serve"), *given, "--settle", "0.1"], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                address = next(
                    found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line))
                )
                wait_for(lambda: Result.stored(tmp_path / "out" / "a"))
                verdict = {"label": "normal", "note": number.name}
                reviews = httpx2.post(f"{address}/slides/a/reviews", json=verdict, trust_env=False, timeout=60).json()
            finally:
                server.send_signal(number)
        assert server.returncode == status
    assert [review["note"] for review in reviews] == ["SIGKILL", "SIGTERM"]
