"""Each loss and augmentation against its formula, worked in NumPy."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, logit, softmax

from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.config import C2AugConfig, CrocoConfig, ModelConfig, resolve
from mil_train.methods import mixture
from mil_train.methods.base import Average
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.c2aug.contrast import BagLoss, GroupLoss, Projections
from mil_train.methods.c2aug.cross_bag import CrossBag, visible_views
from mil_train.methods.c2aug.donors import Donors
from mil_train.methods.croco.default import MixtureCroco
from mil_train.methods.croco.paper import Croco
from mil_train.network.backbones import build_backbone
from mil_train.network.backbones.base import BagOutput
from mil_train.network.backbones.transmil import NystromAttention, pseudo_inverse
from mil_train.network.model import Network
from mil_train.network.packing import ONE_BAG

TASK, WIDTH = Task(classes=["normal", "tumor"], has_negative=True), 8
PRIOR = mixture.SharePrior()
# Slides 0 and 1 are of one patient. Slides 4 and 5 are the negative ones.
SLIDES = [Slide(Source(str(n), Path()), str(max(n, 1)), int(n < 4), "train") for n in range(6)]
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def numpy(tensor):
    return tensor.detach().double().numpy()


def bce(p, target):
    return -np.mean(target * np.log(p) + (1 - target) * np.log(1 - p))


def batch(x, slide=SLIDES[0]):
    return Batch([Sample.whole(slide, x)])


def cross_bag(**settings):
    """Every patch of slide n has the value n."""
    config = C2AugConfig(**settings)
    donors = Donors(SLIDES, WIDTH, config)
    for number, slide in enumerate(SLIDES):
        donors.renew(Sample.whole(slide, torch.full((10 * (number + 1), WIDTH), float(number))), RNG)
    return CrossBag(donors, WIDTH, config, has_negative=True)


@pytest.mark.parametrize("fusion", ["add", "blend"])
@pytest.mark.parametrize("most", [0, 3])
def test_fusion_is_attention_over_the_views(fusion, most):
    augment = cross_bag(mask="none", fusion=fusion, max_fused=most)
    x, views = torch.randn(5, WIDTH), torch.randn(4, WIDTH)
    augment.donors.take = lambda rows: views.repeat(len(rows) // 4, 1)
    q, k = numpy(x) @ numpy(augment.query.weight).T, numpy(views) @ numpy(augment.key.weight).T
    fused = softmax(q @ k.T / np.sqrt(32), axis=1) @ numpy(views)
    for sample in augment.fuse(batch(x).samples * 2, RNG):
        moved = numpy(sample.x - x)
        rows = moved.any(1)
        assert rows.sum() == (most or 5)
        if fusion == "add":
            assert moved[rows] == pytest.approx(fused[rows], abs=1e-5)
        else:
            blend = (moved / (fused - numpy(x)))[rows]
            assert blend == pytest.approx(np.median(blend), abs=1e-3)
            assert 0 <= np.median(blend) <= 0.3


def test_masks_leave_at_least_one_view():
    scores = torch.randn(8000, 4)
    row, element, top = (visible_views(scores, mask) for mask in ("row", "element", "top_k"))
    assert np.bincount(row.sum(1)) / 8000 == pytest.approx([0, 0.25, 0.25, 0.25, 0.25], abs=0.02)
    assert np.bincount(element.sum(1)) / 8000 == pytest.approx(np.array([0, 5, 6, 4, 1]) / 16, abs=0.02)
    assert (scores.where(top, -9).amax(1) < scores.where(~top, 9).amin(1)).all()


def test_donors_are_other_patients_with_the_same_label():
    def counts(slide, **settings):
        donors = cross_bag(**settings).donors
        return np.bincount(donors.take(donors.choose(SLIDES[slide], 300, RNG))[:, 0].long(), minlength=6).tolist()

    assert counts(0, donor_counts="equal") == [0, 0, 150, 150, 0, 0]
    assert counts(0)[:2] + counts(0)[4:] == [0] * 4
    assert counts(4) == [0, 0, 0, 0, 0, 300]
    assert max(counts(2, donor_bags=1)) == 300


@pytest.mark.parametrize(("limit", "most"), [("own_size", 20), ("largest_bag", 60)])
def test_expansion_appends_donors_up_to_its_limit(limit, most):
    augment, x = cross_bag(fusion_probability=0, compression=False, expansion_limit=limit), torch.zeros(10, WIDTH)
    bags = [augment(batch(x)).x for _ in range(900)]
    assert max(map(len, bags)) == most
    assert all(not bag[:10].any() and set(bag[10:, 0].tolist()) <= {2, 3} for bag in bags)


def test_compression_pools_each_patch_into_one_fold():
    augment, x = cross_bag(), torch.eye(WIDTH)
    augment.fold_query.data = torch.randn(WIDTH)
    folds = numpy(augment.compress(Sample.whole(SLIDES[0], x), 4, RNG).x)
    assert (folds > 0).sum(0).tolist() == [1] * WIDTH
    for fold in folds:
        assert fold[fold > 0] == pytest.approx(softmax(numpy(augment.fold_query)[fold > 0] / np.sqrt(WIDTH)), abs=1e-6)
    assert len(augment.compress(Sample.whole(SLIDES[0], x[:1]), 3, RNG).x) == 1


def test_bag_loss_is_info_nce_without_the_slides_own_copies():
    loss, z = BagLoss(WIDTH, C2AugConfig(bank=3)), torch.nn.functional.normalize(torch.randn(6, WIDTH))
    for owner, past in zip((1, 2, 7, 3), z, strict=False):  # the first has left the bank by the end
        loss(past[None], past[None], torch.tensor([owner]))
    expected = -log_softmax(numpy(z[[5, 1, 3]] @ z[4]) / 0.2)[0]
    assert loss(z[4:5], z[5:], torch.tensor([7])).item() == pytest.approx(expected, rel=1e-5)


def test_groups_pool_the_patches_nearest_to_each_prototype():
    heads, h = Projections(WIDTH, C2AugConfig(prototypes=12)), torch.randn(6, WIDTH)
    _, (groups,), (filled,) = heads(BagOutput(None, None, None, h[:1], h, ONE_BAG))
    patches, prototypes = numpy(h), numpy(heads.prototypes)
    nearest = (patches @ (prototypes / np.linalg.norm(prototypes, axis=1, keepdims=True)).T).argmax(1)
    assert np.flatnonzero(filled).tolist() == sorted(set(nearest))
    for index in set(nearest):
        members = patches[nearest == index]
        pooled = softmax(members @ prototypes[index] / np.sqrt(WIDTH)) @ members
        projected = numpy(heads.group.weight) @ pooled + numpy(heads.group.bias)
        assert numpy(groups[index]) == pytest.approx(projected / np.linalg.norm(projected), abs=1e-5)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_group_loss_is_a_centred_kl(preset):
    config = resolve(method="c2aug", preset=preset).c2aug
    loss, (student, teacher), filled = GroupLoss(WIDTH, config), torch.randn(2, 8, WIDTH) / 10, torch.arange(8) < 5
    loss(student[None], teacher[None], filled[None])
    s, t = softmax(numpy(student) / 0.1, 1), softmax(0.9 * numpy(teacher) / config.teacher_temperature, 1)
    expected = (s * np.log(s / t)).sum() if preset == "paper" else (t * np.log(t / s))[:5].sum()
    assert loss(student[None], teacher[None], filled[None]).item() == pytest.approx(expected, rel=1e-4)


def test_the_teacher_is_a_moving_average():
    teacher, student = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    expected = 0.99 * numpy(teacher.weight) + 0.01 * numpy(student.weight)
    Average(teacher, student).update(0.99)
    assert numpy(teacher.weight) == pytest.approx(expected)


def papers_croco(**settings):
    network = Network(WIDTH, TASK, "abmil", resolve(method="croco", preset="paper").model).eval()
    method, x = Croco(network, PRIOR, CrocoConfig(**{"pseudo_labels": "sigmoid"} | settings)), torch.randn(9, WIDTH)
    out = network(x)
    p = expit(numpy(out.patch.evidence))
    return method, x, (expit(out.bag.logits.item()), p.max(), expit(numpy(out.bag.evidence)), p)


def test_crocos_labelled_losses():
    method, x, (bag, top, u, p) = papers_croco()
    negative, positive = (method.labelled_loss(batch(x, SLIDES[number]), 0.5).item() for number in (4, 0))
    assert negative == pytest.approx(bce(bag, 0) + bce(top, 0) + bce(p, 0), rel=1e-5)
    assert positive == pytest.approx(bce(bag, 1) + bce(top, 1) + bce(p, u) + bce(u, p), rel=1e-5)


@pytest.mark.parametrize("levels", ["both", "bag", "instance"])
@pytest.mark.parametrize("directions", ["both", "bag_to_instance", "instance_to_bag"])
def test_crocos_unlabelled_loss_and_its_switches(levels, directions):
    method, x, (bag, top, u, p) = papers_croco(levels=levels, directions=directions)
    terms = {
        ("bag", "bag_to_instance"): bce(top, bag),
        ("bag", "instance_to_bag"): bce(bag, top),
        ("instance", "bag_to_instance"): bce(p, u),
        ("instance", "instance_to_bag"): bce(u, p),
    }
    expected = sum(term for (at, way), term in terms.items() if levels in ("both", at) and directions in ("both", way))
    loss = method.unlabelled_loss(batch(x))
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    loss.backward()  # a target is detached, so a branch that only teaches gets no gradient
    taught = [
        branch.grad is not None for branch in (method.network.bag.attend.w.weight, method.network.patch.score.weight)
    ]
    assert taught == [directions != "bag_to_instance", directions != "instance_to_bag"]


def test_tau_is_held_at_zero_and_then_ramped():
    method = papers_croco(tau=2)[0]
    assert [method.unlabelled_weight(progress) for progress in (0.2, 0.3, 0.9)] == pytest.approx([0, 1, 2])


def mixture_by_hand(log_ratios):
    r, shares = np.exp(log_ratios), np.geomspace(1 / len(log_ratios), 0.2, 9)
    likelihoods = np.array([np.prod(1 - share + share * r) for share in shares])
    each = np.array([share * r / (1 - share + share * r) for share in shares])
    return np.average(each, axis=0, weights=likelihoods), np.log(likelihoods.mean())


def test_the_mixtures_posterior_is_bayes_rule():
    log_ratios = 2 * torch.randn(30, 1)
    (patches, odds), (expected, expected_odds) = (
        mixture.posterior(log_ratios, batch(log_ratios).packing, PRIOR),
        mixture_by_hand(numpy(log_ratios)),
    )
    assert numpy(patches) == pytest.approx(expected, abs=1e-5)
    assert odds.item() == pytest.approx(expected_odds, abs=1e-4)


def test_default_crocos_unlabelled_loss():
    network, x = Network(WIDTH, TASK, "abmil", resolve(method="croco").model).eval(), torch.randn(30, WIDTH)
    method, out = MixtureCroco(network, PRIOR, CrocoConfig()), network(x)
    given_class, odds = mixture_by_hand(numpy(out.patch.evidence))
    belief = (expit(out.bag.logits.item()) + expit(odds)) / 2
    offset = logit(0.99 * 0.025 + 0.01 * (belief * given_class).mean())
    expected = sum(
        bce(expit(branch.logits.item()), belief) + bce(expit(numpy(branch.evidence) + offset), belief * given_class)
        for branch in (out.bag, out.patch)
    )
    assert method.unlabelled_loss(batch(x)).item() == pytest.approx(expected, rel=1e-4)


def test_only_a_large_bags_patches_are_weighted():
    x = torch.randn(2000, WIDTH)
    x[:4] += 9
    small, large = batch(x[:400]), batch(x)
    assert mixture.patch_weights(small.x, small.packing, 0) == 1
    both = Batch([*large.samples, *small.samples])
    assert mixture.patch_weights(both.x, both.packing, 0)[:, 0].tolist() == [100] * 4 + [2] * 1996 + [1] * 400
    assert (mixture.patch_weights(x, large.packing, 0.5) == 2).all()


def test_abmil_and_clam():
    model, h = build_backbone("clam", ModelConfig(width=WIDTH), 1), torch.randn(20, WIDTH)

    def layer(linear, rows):
        return rows @ numpy(linear.weight).T + numpy(linear.bias)

    attend, rows = model.attend, numpy(h)
    attention = softmax(layer(attend.w, np.tanh(layer(attend.v, rows)) * expit(layer(attend.u, rows)))[:, 0])
    bag, order = expit(layer(model.classify, attention @ rows)), np.argsort(-attention)
    extremes = expit(layer(model.cluster, rows[np.r_[order[:8], order[-8:]]]))[:, 0]
    out = model(h)
    assert numpy(out.attention[0]) == pytest.approx(attention, abs=1e-6)
    expected = 0.7 * bce(bag, 1) + 0.3 * bce(extremes, np.repeat([1, 0], 8))
    assert model.loss(out, torch.ones(1, 1)).item() == pytest.approx(expected, rel=1e-5)


def test_nystrom_attention_is_exact_with_a_landmark_for_each_token(monkeypatch):
    matrix = (4 * torch.eye(16) + torch.randn(1, 16, 16) / 4).softmax(2)
    assert numpy(pseudo_inverse(matrix)) == pytest.approx(np.linalg.inv(numpy(matrix)), abs=1e-3)

    monkeypatch.setattr("mil_train.network.backbones.transmil.pseudo_inverse", torch.linalg.inv)
    monkeypatch.setattr("mil_train.network.backbones.transmil.LANDMARKS", 6)
    layer, x = NystromAttention(WIDTH).double(), torch.randn(6, WIDTH).double()
    q, k, _ = np.split(numpy(layer.qkv(layer.norm(x))), 3, axis=1)
    assert numpy(layer(x)[1][0]) == pytest.approx(softmax(k @ q[0] / np.sqrt(WIDTH)), abs=1e-6)
