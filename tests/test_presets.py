"""The `paper` presets against the papers' formulas, worked in NumPy; and what each method adds to plain training."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.catalogue import RIVALS
from mil_train.cohort.splits import Division
from mil_train.cohort.store import BagStore
from mil_train.config import merged, resolve
from mil_train.methods import build_method
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SharePrior
from mil_train.network.backbones import transmil
from mil_train.network.model import Network
from mil_train.training.fit import fit

TASK, WIDTH = Task(classes=["normal", "tumor"], has_negative=True), 8
SLIDES = [Slide(Source(str(n), Path()), str(n), n % 2, "train") for n in range(8)]


def numpy(tensor):
    return tensor.detach().double().numpy()


def layer(linear, rows):
    return rows @ numpy(linear.weight).T + (0 if linear.bias is None else numpy(linear.bias))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def bce(p, target):
    return -np.mean(target * np.log(p) + (1 - target) * np.log(1 - p))


def papers(method, **settings):
    """The method, and a bag for each slide."""
    torch.manual_seed(0)
    config = resolve(**merged({"method": method, "preset": "paper", "model": {"width": WIDTH, "dropout": 0}}, settings))
    network = Network(WIDTH, TASK, config.backbone, config.model)
    built = build_method(network, config, Division(SLIDES, [], []), SharePrior(), None)
    built.prepare(bags := [Sample.whole(slide, torch.randn(10 + 3 * n, WIDTH)) for n, slide in enumerate(SLIDES)])
    return built, bags


def c2aug_by_hand(network, heads, x):
    """A pseudo-bag's probability, representation z and groups g."""
    h, attend = np.maximum(layer(network.project, x), 0), network.bag.attend
    a = softmax(layer(attend.w, np.tanh(layer(attend.v, h)) * expit(layer(attend.u, h)))[:, 0])
    z = unit(layer(heads.bag[2], np.maximum(layer(heads.bag[0], a @ h), 0)))
    outputs, prototypes = len(h) * a[:, None] * h, numpy(heads.prototypes)
    nearest, groups = (outputs @ unit(prototypes).T).argmax(1), []
    for index, prototype in enumerate(prototypes):
        members = outputs[nearest == index] if index in nearest else prototype[None]
        groups.append(softmax(members @ prototype / np.sqrt(WIDTH)) @ members)
    return expit(layer(network.bag.classify, a @ h)), z, unit(layer(heads.group, np.array(groups)))


def test_c2augs_whole_loss_is_equation_9():
    method, bags = papers("c2aug", c2aug={"alpha": 0.3, "beta": 0.7})
    for weight in (*method.teacher.parameters(), *method.teacher_heads.parameters()):
        weight.add_(0.1 * torch.randn_like(weight))
    pseudo_bags, bank, centre = [], [], 0
    method.augment.register_forward_hook(lambda _, given, made: pseudo_bags.append(numpy(made.x)))
    method.inner.supervised = lambda batch, progress: (torch.tensor(np.nan), 0)  # the patch branch is ours
    for bag in [*bags, *bags[:3]]:
        loss = method.labelled_loss(Batch([bag]), 0.5).item()
        p, z, g_s = c2aug_by_hand(method.network, method.heads, pseudo_bags[-2])
        _, positive, g_t = c2aug_by_hand(method.teacher, method.teacher_heads, pseudo_bags[-1])
        keys = np.array([positive, *(past for slide, past in bank if slide != bag.slide)])
        l_bag = -log_softmax(keys @ z / 0.2)[0]
        p_s, p_t = softmax(g_s / 0.1, 1), softmax((g_t - centre) / 0.1, 1)
        l_group = (p_s * np.log(p_s / p_t)).sum()
        assert loss == pytest.approx(bce(p, bag.slide.label) + 0.3 * l_bag + 0.7 * l_group, rel=1e-4)
        assert not np.array_equal(*pseudo_bags[-2:])
        bank, centre = [*bank, (bag.slide, positive)], 0.9 * centre + 0.1 * g_t


def test_the_papers_fusion_is_equation_2_on_every_patch_with_distinct_donors():
    augment = papers("c2aug", c2aug={"mask": "none"})[0].augment
    x, views = torch.randn(5, WIDTH), torch.randn(5, 4, WIDTH)
    q, k, v = layer(augment.query, numpy(x)), layer(augment.key, numpy(views)), layer(augment.value, numpy(views))
    expected = np.einsum("nm,nmd->nd", softmax(np.einsum("nd,nmd->nm", q, k) / np.sqrt(WIDTH), axis=1), v)
    assert numpy(augment.attend(x, views)) == pytest.approx(expected, abs=1e-5)
    rng, large = np.random.default_rng(0), Sample.whole(SLIDES[0], torch.randn(3000, WIDTH))
    assert (augment.fuse([large], rng)[0].x != large.x).any(1).all()
    for count in (40, 66, 100):  # the other negative bags hold 66 patches
        uses = np.unique(augment.donors.choose(SLIDES[0], count, rng), return_counts=True)[1]
        assert (len(uses), uses.sum(), uses.max()) == (min(count, 66), count, -(-count // 66))


def reached(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()), allow_unused=True, retain_graph=True)
    return any(each is not None and each.any() for each in gradients)


@pytest.mark.parametrize("backbone", ["abmil", "dsmil", "dtfd", "transmil"])
def test_each_of_c2augs_losses_trains_what_the_paper_says(monkeypatch, backbone):
    monkeypatch.setattr(transmil, "LANDMARKS", 4)
    (method, bags), terms = papers("c2aug", backbone=backbone), {}
    for name in ("bag_loss", "group_loss"):
        getattr(method, name).register_forward_hook(lambda _, given, loss, name=name: terms.update({name: loss}))
    network = method.network
    for bag in bags[:2]:
        loss = method.labelled_loss(Batch([bag]), 0.5)
    assert reached(terms["bag_loss"], network.project)
    assert reached(terms["group_loss"], network.bag.second if backbone == "transmil" else network.bag)
    assert reached(loss, method.augment.value)
    on_fusion = []
    for _ in range(2):
        torch.manual_seed(1)
        method.bag_loss.owners.fill_(-1), method.group_loss.centre.zero_()
        on_fusion += torch.autograd.grad(method.labelled_loss(Batch(bags[:1]), 0.5), method.augment.value.weight)
        network.patch.score.weight.data += 1
    assert torch.equal(*on_fusion)  # the patch branch has no part in it


@pytest.mark.parametrize("backbone", ["abmil", "dsmil"])
def test_crocos_u_is_the_normalised_attention(backbone):
    method, bags = papers("croco", backbone=backbone)
    network, h = method.network, np.maximum(layer(method.network.project, numpy(bags[1].x)), 0)
    if backbone == "abmil":  # eq. 3
        a = softmax(layer(network.bag.attend.w, np.tanh(layer(network.bag.attend.v, h)))[:, 0])
    else:
        q = np.tanh(layer(network.bag.query[0], h))
        a = softmax(q @ q[layer(network.bag.score, h).argmax()] / np.sqrt(WIDTH))
    u, p = 0.01 + 0.98 * (a - a.min()) / np.ptp(a), expit(layer(network.patch.score, h))[:, 0]
    bag = expit(network(bags[1].x).bag.logits.item())
    expected = bce(bag, p.max()) + bce(p.max(), bag) + bce(p, u) + bce(u, p)
    assert method.unlabelled_loss(Batch(bags[1:2])).item() == pytest.approx(expected, rel=1e-3)


def test_c2aug_leaves_the_scale_of_paper_crocos_patch_scores():
    method, bags = papers("croco", croco={"c2aug": True})
    method.labelled_loss(Batch(bags[:1]), 0.5)
    out = method.network(bags[0].x)
    assert torch.equal(method.network.patch_logits(out), out.patch.evidence)


@pytest.mark.parametrize("method", ["c2aug", "croco"])
def test_a_preset_or_method_given_over_a_runs_config_takes_effect(tmp_path, method):
    own, path = {"seed": 3, "training": {"epochs": 3}}, tmp_path / "config.toml"
    for before, now in (("default", "paper"), ("paper", "default")):
        path.write_text(resolve(method=method, preset=before, **own).toml())
        assert resolve(path, method=method, preset=now) == resolve(method=method, preset=now, **own)
        assert resolve(path, method="baseline") == resolve(method="baseline", preset=before, **own)
    for named in ("", 'preset = "paper"\n'):
        path.write_text(named + "[training]\nmembers = 2")
        assert resolve(path, method=method, preset="paper").training.members == 2


def test_the_manual_gives_every_setting_its_default():
    manual = (Path(__file__).parent.parent / "docs" / "training.md").read_text("utf-8")
    for table, settings in tomllib.loads(resolve().toml()).items():
        if isinstance(settings, dict):
            section = manual.partition(f"### `[{table}]`")[2].partition("\n#")[0]
            rows = (line.split(" | ") for line in section.splitlines() if line.startswith("| `"))
            assert {row[0].strip("| `"): tomllib.loads(f"v = {row[1].strip('`')}")["v"] for row in rows} == settings


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The backbone's weights after a short run with some settings."""
    folder, rng, slides = tmp_path_factory.mktemp("bags"), np.random.default_rng(0), []
    for index in range(12):
        np.save(folder / f"{index}.npy", rng.normal(index % 2, size=(12, WIDTH)).astype(np.float32))
        slides.append(Slide(Source(str(index), folder / f"{index}.npy"), str(index), index % 2, "train"))
    store, schedule = BagStore(slides, 1), {"members": 1, "epochs": 1, "min_steps": 20, "learning_rate": 0.01}

    def backbone(*settings):
        config = resolve(
            **merged({"labelled_fraction": 0.7, "model": {"width": WIDTH}, "training": schedule}, *settings)
        )
        return fit(store, slides, TASK, config).checkpoint.ensemble.members[0].bag.classify.weight

    return backbone


FAINT = 1e-30  # the loss is still worked out, with the same random draws
PAPER_C2AUG, PAPER_CROCO = ({"method": name, "preset": "paper"} for name in ("c2aug", "croco"))


@pytest.mark.parametrize(
    ("settings", "without"),
    [
        *(({"rival": name, "rivals": {"confidence": 0.5}}, {"rivals": {"weight": FAINT}}) for name in RIVALS),
        *(
            (each, {"c2aug": {name: FAINT}})
            for each in ({"method": "c2aug"}, PAPER_C2AUG)
            for name in ("alpha", "beta")
        ),
        ({"method": "c2aug", "c2aug": {"alpha": 0, "beta": 0}}, {"c2aug": {"max_blend": 0}}),
        *((each, {"croco": {"tau": FAINT}}) for each in ({"method": "croco"}, PAPER_CROCO)),
    ],
    ids=str,
)
def test_each_methods_own_term_changes_what_is_learned(learned, settings, without):
    assert (learned(settings) - learned(settings, without)).abs().max() > 1e-5
