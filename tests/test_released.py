"""What the releases stored opens whole, and scores as it did."""

import json
import shutil

import numpy as np
import pytest
import torch

from helpers import cli, read_csv
from mil_engine import Runtime, Scorer, SlideOptions
from mil_engine.backends.ort import OrtHeads
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.features.files import written_from
from mil_engine.records.legacy import stamp
from mil_engine.scoring.result import Result
from mil_export.checks import typical_bag
from mil_train.config import resolve
from mil_train.network.checkpoint import Checkpoint


@pytest.fixture
def released(shared):
    return shared / "released" / "format-1"


def scored(bundle, released):
    with Scorer(bundle, Runtime(precision="fp32")) as scorer:
        return scorer.score(released / "unseen.svs")


def test_a_bundle_gives_its_stored_result(released):
    before, now = Result.stored(released / "results" / "unseen"), scored(released / "model.mil", released)
    assert (now.label, now.patches, now.model_hash) == (before.label, before.patches, before.model_hash)
    assert now.probabilities == pytest.approx(before.probabilities, abs=1e-4)
    assert now.quality.reasons == before.quality.reasons


def test_a_checkpoint_evaluates_and_exports_as_before(released, tmp_path):
    model, given = released / "run" / "model.pt", ("--labels", released / "labels.csv", "--out", tmp_path)
    cli("mil-train", "evaluate", model, "--features", released / "run" / "features", *given)
    before, now = (
        [float(row["probability_tumor"]) for row in read_csv(folder / "predictions.csv")]
        for folder in (released / "run", tmp_path)
    )
    assert now == pytest.approx(before, abs=1e-4)
    cli("mil-export", model, "--out", tmp_path / "m.mil", "--precision", "fp32")
    stored = json.loads((released / "results" / "unseen" / "result.json").read_text())
    assert scored(tmp_path / "m.mil", released).probabilities == pytest.approx(stored["probabilities"], abs=1e-4)


def test_a_checkpoint_pools_a_large_bag_as_its_bundle_does(released):
    checkpoint = Checkpoint.load(released / "run" / "model.pt")
    bag = typical_bag(checkpoint, 3000)
    expected = OrtHeads(released / "model.mil" / "head.onnx").run(bag).bag_logits
    assert np.asarray(checkpoint.ensemble(torch.from_numpy(bag))[0]) == pytest.approx(expected, abs=1e-3)


def test_its_features_take_more_slides_and_train_again(released, tmp_path):
    features = shutil.copytree(released / "run" / "features", tmp_path / "features")
    features.chmod(0o755)
    recipe = written_from(features / "slide_00.h5")[0]
    encoder = "--encoder", recipe.encoder, "--patch-um", recipe.patch_um, "--patch-px", recipe.patch_px
    said = cli("mil-train", "extract", released / "unseen.svs", "--out", features, *encoder).stderr
    assert "Keeping the plain recipe" in said
    assert written_from(features / "unseen.h5")[0] == recipe
    config = released / "run" / "config.toml"
    assert resolve(config).training.members == 2
    given = "--features", features, "--labels", released / "labels.csv", "--config", config, "--out", tmp_path / "run"
    assert "lack evened-out stain and twins" in cli("mil-train", "croco", *given).stderr


def test_a_stored_result_stays_and_is_known_while_its_slide_is_untouched(released, tmp_path):
    out = shutil.copytree(released / "results", tmp_path / "out", copy_function=shutil.copyfile)
    for folder in (out, out / "unseen"):
        folder.chmod(0o755)
    content = json.loads((out / "unseen" / "result.json").read_text())
    content["input_hash"] = stamp(
        source_of(released / "unseen.svs"), SlideOptions(), content["backend"], content["precision"]
    )
    (out / "unseen" / "result.json").write_text(json.dumps(content))
    other = shutil.copyfile(released / "unseen.svs", tmp_path / "unseen.svs")
    with Scorer(released / "model.mil", Runtime(content["backend"], content["precision"])) as scorer:
        assert scorer.score(released / "unseen.svs", out).format_version == 1
        assert json.loads((out / "unseen" / "result.json").read_text()) == content
        assert scorer.score(other, out).slide_id == "unseen"


def test_a_bundle_of_format_2_gives_its_stored_result_and_that_still_opens(shared):
    released = shared / "released" / "format-2"
    before = Result.stored(released / "results" / "A2")
    with Scorer(released / "model.mil", Runtime(precision="fp32")) as scorer:
        now = scorer.score(released / "scans" / "P1" / "A2.svs")
    assert (before.format_version, before.promise_mm, now.format_version) == (2, None, 5)
    assert (now.label, now.patches, now.model_hash) == (before.label, before.patches, before.model_hash)
    assert now.probabilities == pytest.approx(before.probabilities, abs=1e-3)
