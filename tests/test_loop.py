"""The loop's short cuts change no answer: several bags a step, samples of large bags, and parallel processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import write_bags
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError, ModelError
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_engine.validation.figures import auc
from mil_train.catalogue import BACKBONES
from mil_train.cohort.splits import Division, divide
from mil_train.cohort.store import BagStore
from mil_train.config import merged, resolve
from mil_train.methods import base, build_method
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SharePrior, patch_targets, posterior
from mil_train.network.model import Network
from mil_train.network.quick import dropout
from mil_train.training import fit as fitting
from mil_train.training import loop, samples
from mil_train.training.workers import run_jobs

BINARY = Task(classes=["normal", "tumor"], has_negative=True)
GRADES = Task(classes=["normal", "b", "c"], has_negative=True)
SUBTYPES = Task(classes=["a", "b", "c"], has_negative=False)
PACKING = [name for name in BACKBONES if name != "transmil"]
WIDTH = 16


def method_of(task, slides, features=WIDTH, **settings):
    torch.manual_seed(0)
    config = resolve(**merged({"model": {"width": 8}}, settings))
    network = Network(features, task, config.backbone, config.model)
    return build_method(network, config, Division(slides, slides, []), SharePrior(), None).eval()


def random_samples(task, lengths):
    slides = [Slide(Source(str(n), Path()), str(n), n % len(task.classes), "train") for n in range(len(lengths))]
    return slides, [Sample.whole(slide, torch.randn(n, WIDTH)) for slide, n in zip(slides, lengths, strict=True)]


@pytest.mark.parametrize("task", [BINARY, GRADES, SUBTYPES], ids=["binary", "grades", "subtypes"])
@pytest.mark.parametrize("backbone", PACKING)
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_steps_loss_is_the_mean_of_its_bags_losses(monkeypatch, task, backbone, preset):
    monkeypatch.setattr(base, "PREVALENCE_RATE", 0)
    monkeypatch.setattr(base, "STEADY_RATE", 0)
    slides, bags = random_samples(task, [30, 3, 600, 1, 17, 9])
    bags[4] = replace(bags[4], lesion=np.arange(17) < 2)
    method = method_of(task, slides, method="croco", backbone=backbone, preset=preset, model={"distil": "maxmins"})
    labelled = [lambda batch, at=progress: method.labelled_loss(batch, at) for progress in (0, 0.15, 0.5)]
    for loss in labelled + [method.unlabelled_loss] * (task.has_negative or preset == "paper"):
        assert loss(Batch(bags)).item() == pytest.approx(np.mean([loss(Batch([bag])).item() for bag in bags]), rel=1e-4)


@pytest.mark.parametrize("backbone", ["abmil", "dsmil", "maxpool"])
def test_a_row_that_counts_for_several_is_that_row_repeated(backbone):
    slides, (bag,) = random_samples(GRADES, [12])
    network, counts = method_of(GRADES, slides, backbone=backbone).network, np.arange(1, 13)
    repeated = bag.x.repeat_interleave(torch.tensor(counts), 0)
    counted = Batch([replace(bag, counts=counts.astype(np.float32))])
    out, expected = network(counted.x, counted.packing), network(repeated)
    torch.testing.assert_close((out.bag.logits, out.patch.logits), (expected.bag.logits, expected.patch.logits))
    whole = Batch([Sample.whole(slides[0], repeated)]).packing
    patches, odds = posterior(expected.patch.evidence, whole, SharePrior())
    torch.testing.assert_close(
        posterior(out.patch.evidence, counted.packing, SharePrior()), (patches[counts.cumsum() - 1], odds)
    )


def test_at_first_the_top_twentieth_of_each_bag_is_positive():
    batch = Batch(random_samples(BINARY, [100, 30])[1])
    labels = patch_targets(batch.x[:, :2], batch.packing, SharePrior(), 0.15)
    for scores, found, count in zip(batch.x[:, :2].split([100, 30]), labels.split([100, 30]), (5, 2), strict=True):
        assert np.array_equal(found, scores.numpy() >= np.sort(scores.numpy(), axis=0)[-count])


def test_bf16_and_quick_dropout_are_near_the_plain_forms():
    slides, _ = random_samples(BINARY, [1, 1])
    network, x = method_of(BINARY, slides, 256, model={"width": 128}).network, torch.randn(70, 256)
    batch = Batch([Sample.whole(slides[0], x.bfloat16())])
    torch.testing.assert_close(network(batch.x, batch.packing).bag.evidence, network(x).bag.evidence, atol=3e-3, rtol=0)
    dropped = dropout(torch.ones(4000, 16), 0.25)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean(0).numpy() == pytest.approx(1, abs=0.04)


def test_rankings_take_turns_at_the_top_of_a_sample():
    scores = np.c_[np.where(np.arange(100) == 50, 0, -np.inf), np.arange(100), -np.arange(100)]
    rows = samples.choose_rows(scores, 7, 30, np.random.default_rng(0))
    assert rows[:7].tolist() == [50, 99, 0, 98, 1, 97, 2]
    assert len(set(rows)) == 30


def write_cohort(folder, count, size, lesion, shift=5):
    """In the odd slides, the first `lesion` patches are moved along features 0 to 2."""
    rng, slides = np.random.default_rng(0), []
    for index in range(count):
        bag = rng.standard_normal((size, WIDTH), np.float32)
        bag[: lesion * (index % 2), :3] += shift
        np.save(folder / f"{index}.npy", bag)
        slides.append(Slide(Source(str(index), folder / f"{index}.npy"), str(index), index % 2, "train"))
    return slides


def fitted(slides, states=None, outlines=fitting.NO_OUTLINES, **settings):
    quick = {"model": {"width": 16}, "training": {"members": 1, "epochs": 1, "min_steps": 40, "learning_rate": 0.005}}
    config = resolve(**merged(quick, settings))
    store = BagStore(slides, config.training.cache_gb)
    return fitting.fit(store, slides, BINARY, config, states, outlines=outlines).checkpoint.ensemble


def weights(ensemble):
    return torch.cat([value.flatten() for value in ensemble.state_dict().values()])


def test_a_lesion_that_a_random_sample_would_miss_is_learned(tmp_path, monkeypatch):
    """Eight patches of 2,000, of which a step sees 32 and the pool holds 100."""
    monkeypatch.setattr(loop, "FEWEST_STEPS", 200)
    monkeypatch.setattr(samples, "POOLED_ROWS", 1200)
    slides = write_cohort(tmp_path, 24, 2000, 8, shift=8)
    model = fitted(slides[:12], method="croco", training={"min_steps": 400, "max_patches": 32})
    outputs = [model(torch.from_numpy(np.load(slide.source.path))) for slide in slides[12:]]
    assert auc(np.arange(12) % 2 == 1, np.array([float(logits[0, 1]) for logits, _, _ in outputs])) == 1
    assert all(set(scores[:, 0].topk(8).indices.tolist()) == set(range(8)) for _, scores, _ in outputs[1::2])
    assert min(scores[:8].mean() for _, scores, _ in outputs[1::2]) > 0.2


def test_processes_streaming_and_a_stop_leave_the_weights_alike(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # earlier tests can spoil a fork
        fresh.submit(stop_and_resume_in_processes, tmp_path).result()


def stop_and_resume_in_processes(tmp_path):
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(loop, "FEWEST_STEPS", 20)
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(samples, "POOLED_ROWS", 14 * 40)
    slides, real = write_cohort(tmp_path, 14, 60, 6), loop.Trainer._round
    settings = {"method": "croco", "croco": {"c2aug": True}, "labelled_fraction": 0.8}
    schedule = {"members": 3, "max_patches": 16}
    monkeypatch.setattr(fitting, "workers_for", lambda _: 1)
    expected = weights(fitted(slides, training=schedule, **settings))

    def stopping(trainer, index):
        if index == 10:
            raise CohortError(f"stopped in {os.getpid()}")
        real(trainer, index)

    monkeypatch.setattr(fitting, "workers_for", lambda _: 2)
    with monkeypatch.context() as patch, pytest.raises(CohortError, match="stopped in") as stop:
        patch.setattr(loop.Trainer, "_round", stopping)
        fitted(slides, tmp_path / "states", training=schedule | {"cache_gb": 0}, **settings)
    assert str(stop.value) != f"stopped in {os.getpid()}"
    assert list((tmp_path / "states").glob("*.pt"))
    resumed = fitted(slides, tmp_path / "states", training=schedule | {"cache_gb": 0}, **settings)
    assert torch.equal(weights(resumed), expected)


def test_a_worker_that_dies_is_reported_and_the_others_are_ended(tmp_path):
    def endless(report):
        (tmp_path / "pid").write_text(str(os.getpid()))
        (tmp_path / "begun").touch()
        signal.pause()

    def dying(report):
        while not (tmp_path / "begun").exists():
            report(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ModelError, match="process died"):
        run_jobs([endless, dying], 2, lambda share: None)
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "baseline"},
        {"method": "c2aug"},
        {"method": "c2aug", "preset": "paper"},
        {"method": "croco", "training": {"max_patches": 16}},
        {"method": "croco", "preset": "paper", "training": {"optimiser": "adam"}},
        {"rival": "mixupmil"},
    ],
    ids=str,
)
def test_outlines_teach_the_patch_branch_what_labels_cannot(tmp_path, settings):
    """Two kinds of patch come with the label, and only the fainter is outlined as lesion."""
    slides = write_cohort(tmp_path, 10, 40, 4, shift=2)
    for slide in slides[1::2]:
        bag = np.load(slide.source.path)
        bag[4:8, 3:6] += 6
        np.save(slide.source.path, bag)
    outlines = {slide.source: np.arange(40) < 4 for slide in slides[1::2]}
    settings = merged({"training": {"min_steps": 100, "learning_rate": 0.02}}, settings)
    probe = torch.zeros(2, WIDTH)
    probe[0, :3], probe[1, 3:6] = 2, 6
    lesion, companion = fitted(slides, outlines=outlines, **settings)(probe)[1][:, 0].tolist()
    assert lesion > 0.5 > companion


def test_only_outlines_of_labelled_training_slides_reach_a_network_and_its_resumption(tmp_path):
    slides, settings = write_cohort(tmp_path, 24, 30, 4), {"method": "croco", "labelled_fraction": 0.75}
    (division,) = divide(slides, BINARY, resolve(training={"members": 1}, **settings))
    assert any(slide.label for slide in division.validation)

    def trained(outlined, patches=4):
        outlines = {slide.source: np.arange(30) < patches for slide in outlined}
        return weights(fitted(slides, tmp_path / "states", outlines, **settings))

    barred = trained([*division.validation, *division.unlabelled])
    assert torch.equal(barred, weights(fitted(slides, **settings)))
    assert torch.equal(barred, trained(division.labelled, 0))
    positive = [slide for slide in division.labelled if slide.label]
    assert not torch.equal(barred, first := trained(positive))
    assert not torch.equal(first, trained(positive, 3))


def test_a_program_can_train_after_it_has_exported_and_after_it_has_trained(tmp_path):
    write_bags(tmp_path)
    code = """
from pathlib import Path
import torch
from mil_train.cohort.sheet import Sheets
from mil_train.config import resolve
from mil_train.run import train
from mil_train.training import workers

workers.cores = lambda: 2
torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
for name in "ab":
    print(workers.workers_for(0))
    train(Path("features"), Sheets(Path("labels.csv")), Path(name), resolve(Path("quick.toml"), folds=2))
    torch.ones(1, requires_grad=True).sum().backward()
"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said.split()[0] == "2"
    assert (tmp_path / "a" / "predictions.csv").read_text() == (tmp_path / "b" / "predictions.csv").read_text()
