"""The rival methods against their formulas, worked in NumPy, and in the training loop."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit

from helpers import cli, read_csv, write_bags
from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.catalogue import RIVALS, load
from mil_train.config import ModelConfig, RivalsConfig
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SharePrior
from mil_train.methods.rivals.views import TwoViews
from mil_train.network.model import Network

WIDTH = 8
# Slides 0 and 1 are of one patient. Slides 5 and 6 are the negative ones.
SLIDES = [Slide(Source(str(n), Path()), str(max(n, 1)), int(n < 5), "train") for n in range(7)]
BAGS = {
    slide: torch.randn(8 + 4 * n, WIDTH, generator=torch.Generator().manual_seed(n)) for n, slide in enumerate(SLIDES)
}
X = BAGS[SLIDES[1]]
SAMPLE = Sample.whole(SLIDES[1], X)
BATCH = Batch([SAMPLE])


def rival(name, bias=0.0, **settings):
    torch.manual_seed(0)
    task = Task(classes=["normal", "tumor"], has_negative=True)
    network, config = Network(WIDTH, task, "abmil", ModelConfig(dropout=0)), RivalsConfig(**settings)
    network.bag.classify.bias.data += bias
    if issubclass(kind := load(RIVALS[name]), TwoViews):
        return kind(network, SharePrior(), config)
    return kind(network, SharePrior(), config, SLIDES, lambda some: (Sample.whole(each, BAGS[each]) for each in some))


def probability(network, x):
    return expit(network.bag_branch(x).logits.item())


def top(method, x, count):
    attention = method.teacher.bag_branch(x).attention[0].numpy()
    return x.numpy()[attention >= np.sort(attention)[-count]]


def test_mixupmil_moves_a_share_of_the_patches_toward_others_of_the_bag():
    x = torch.arange(200.0)[:, None].repeat(1, WIDTH)
    sample, _, share = rival("mixupmil", mixed_share=0.25).pseudo_bag(Sample.whole(SLIDES[0], x))
    mixed = sample.x
    moved = (mixed - x)[(mixed != x).any(1)]
    assert (sample.slide, share) == (SLIDES[0], 0)
    assert 47 <= len(moved) <= 50  # a patch may draw itself
    assert (moved.sign().std(1) == 0).all() and (moved.std(1) > 0).all()  # one partner, a share for each feature
    assert mixed.min() >= 0 and mixed.max() <= 199


def test_rankmix_mixes_top_patches_and_labels_alike():
    method, labels = rival("rankmix"), set()
    for _ in range(30):
        mixed, partner, share = method.pseudo_bag(SAMPLE)
        expected = (1 - share) * X.numpy() + share * top(method, BAGS[partner], len(X))
        assert mixed.x.numpy() == pytest.approx(expected, abs=1e-5)
        assert mixed.slide == SLIDES[1]
        assert partner.patient != SLIDES[1].patient
        labels.add(partner.label)
    assert labels == {0, 1}


def test_dpbaug_joins_equally_many_key_patches_of_four_bags_of_one_class():
    method = rival("dpbaug")
    mixed = method.pseudo_bag(SAMPLE)[0].x
    expected = np.concatenate([top(method, BAGS[slide], 3) for slide in SLIDES[1:5]])
    assert sorted(mixed.tolist()) == sorted(expected.tolist())


def test_a_pseudo_bag_adds_the_loss_of_its_soft_label_once_ranks_are_learnt(monkeypatch):
    def loss(weight, progress):
        method = rival("rankmix", weight=weight)
        monkeypatch.setattr(method, "pseudo_bag", lambda each: (Sample.whole(each.slide, 2 * each.x), SLIDES[6], 0.7))
        return method.labelled_loss(BATCH, progress).item()

    p = probability(rival("rankmix").network, 2 * X)
    assert loss(2, 1) - loss(0, 1) == pytest.approx(-2 * (0.3 * np.log(p) + 0.7 * np.log(1 - p)), abs=1e-5)
    assert loss(2, 0.2) == loss(0, 0.2)


def test_mean_teacher_pulls_the_student_to_the_teacher():
    method = rival("mean-teacher", noise=0, dropout=0)
    method.teacher.bag.classify.bias.data += 1
    gap = probability(method.network, X) - probability(method.teacher, X)
    assert method.unlabelled_loss(BATCH).item() == pytest.approx(2 * gap**2, abs=1e-6)


@pytest.mark.parametrize(("bias", "counts"), [(4, True), (-4, True), (1, False)])
def test_fixmatch_learns_from_confident_bags_alone(bias, counts):
    method = rival("fixmatch", bias, noise=0, dropout=0)
    p = probability(method.network, X)
    assert method.unlabelled_loss(BATCH).item() == pytest.approx(-np.log(max(p, 1 - p)) * counts, abs=1e-6)


def test_freematch_adapts_its_thresholds():
    method = rival("freematch", 1, noise=0, dropout=0)
    p = probability(method.network, X)
    q, hot = np.array([1 - p, p]), np.array([0, 1])

    def balanced(rate):
        ratio = (0.5 + rate * (q - 0.5)) / (0.5 + rate * (hot - 0.5))
        return ratio / ratio.sum()

    expected = -np.log(p) + 0.01 * balanced(0.01) @ np.log(balanced(1 / 32))
    assert method.unlabelled_loss(BATCH).item() == pytest.approx(expected, abs=1e-6)
    assert method.level.item() == pytest.approx(0.99 * 0.5 + 0.01 * p)
    method.level.fill_(0.9)
    assert method.unlabelled_loss(BATCH).item() == 0
    method.on_weak[0] = torch.tensor([0.8, 0.2])  # a class that is seldom predicted has a lower bar
    assert method.unlabelled_loss(BATCH).item() > 0


@pytest.mark.parametrize("classes", [("normal", "tumor"), ("a", "b", "c")])
@pytest.mark.parametrize("name", RIVALS)
def test_each_rival_learns(tmp_path, name, classes):
    given = write_bags(tmp_path, 30, classes, test=12)
    (tmp_path / "quick.toml").write_text(
        "[model]\nwidth = 32\n[training]\nmembers = 1\nepochs = 1\nmin_steps = 200\nlearning_rate = 0.005"
    )
    cli("mil-train", "baseline", "--rival", name, *given, "--labelled-fraction", 0.6, "--out", tmp_path / "run")
    assert sum(row["label"] == row["predicted"] for row in read_csv(tmp_path / "run" / "predictions.csv")) >= 11
    assert f'rival = "{name}"' in (tmp_path / "run" / "config.toml").read_text()


def test_a_rival_that_could_not_act_is_refused(tmp_path):
    given = *write_bags(tmp_path), "--out", tmp_path / "run"
    assert "needs unlabelled slides" in cli("mil-train", "baseline", "--rival", "fixmatch", *given, status=1).stderr
    (tmp_path / "quick.toml").write_text('rival = "rankmix"')
    assert "mil-train baseline --rival rankmix" in cli("mil-train", "croco", *given, status=2).stderr
