"""Extraction, and the feature files of other tools."""

import os
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch

from helpers import cli, read_csv, write_bags
from mil_engine import Scorer
from mil_engine.core.errors import InputError
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features

SMALL, WIDER = (("--encoder", "resnet18", "--patch-um", um, "--patch-px", 64) for um in (64, 96))
ROWS = np.random.default_rng(0).random((6, 512)).astype(np.float16).astype(np.float32)


def read(path, mpp=None):
    return read_features(source_of(path), mpp)


def write_h5(path, key="features", features=ROWS, coords=None, coords_attrs=(), **attributes):
    with h5py.File(path, "w") as file:
        file[key] = features
        file["coords"] = np.c_[np.arange(len(features)) * 64, np.zeros(len(features))] if coords is None else coords
        file["coords"].attrs.update(coords_attrs)
        file.attrs.update(attributes)
    return path


def test_extraction_skips_finished_slides_and_goes_on_past_bad_ones(lab, tmp_path):
    slides, out = tmp_path / "slides", tmp_path / "features"
    slides.mkdir()
    shutil.copy(lab.slide(0), slides / "a.svs")
    (slides / "bad.svs").write_bytes(b"")
    assert "bad.svs" in cli("mil-train", "extract", slides, "--out", out, *SMALL, status=1).stderr
    assert sorted(path.name for path in out.rglob("a.*")) == ["a.h5", "a.jpg"]
    with h5py.File(out / "a.h5") as file:
        assert file["features"].shape == (len(file["coords"]), 512)
        assert file["coords"].attrs["patch_size"] == 64
    (slides / "bad.svs").unlink()
    assert "already extracted" in cli("mil-train", "extract", slides, "--out", out, *SMALL).stderr
    shutil.copy(lab.slide(1), slides / "a.svs")
    cli("mil-train", "extract", slides, "--out", out, *SMALL)
    assert np.array_equal(read(out / "a~2.h5").features, read(lab.features(1)).features)
    assert np.array_equal(read(out / "a.h5").features, read(lab.features(0)).features)

    before = (out / "a.h5").read_bytes()
    assert "patch_um 64.0 against 96.0" in cli("mil-train", "extract", slides, "--out", out, *WIDER, status=2).stderr
    assert (out / "a.h5").read_bytes() == before


def test_openvino_extracts_from_a_cached_graph_and_pytorch_where_it_cannot(lab, tmp_path, monkeypatch):
    def extract(name):
        said = cli("mil-train", "extract", lab.slide(1), "--out", tmp_path / name, *SMALL, "--precision", "fp32").stderr
        return said, read(tmp_path / name / "slide_01.h5").features

    monkeypatch.setenv("MIL_CACHE", str(tmp_path / "cache"))
    said, expected = extract("first")
    assert "Preparing" in said and "Encoding with OpenVINO" in said
    assert "Preparing" not in extract("cached")[0]

    (graph,) = (tmp_path / "cache").rglob("*.onnx")
    graph.write_bytes(graph.read_bytes()[:-1000] + bytes(1000))
    said, found = extract("damaged")
    assert "Preparing" in said
    assert np.array_equal(found, expected)

    monkeypatch.setenv("MIL_CACHE", str(graph))  # no folder can be made there
    said, found = extract("uncached")
    assert "Not OpenVINO" in said and "Encoding with PyTorch" in said
    assert np.abs(found - expected).max() < 1e-3


def test_a_bundle_extracts_its_own_kind_of_features(lab, tmp_path):
    cli("mil-train", "extract", lab.slide(1), "--out", tmp_path / "a", "--encoder", lab.bundle, "--precision", "fp32")
    cli("mil-train", "extract", lab.slide(1), "--out", tmp_path / "b", *SMALL, "--precision", "fp32")
    bundled, named = (read(tmp_path / name / "slide_01.h5") for name in "ab")
    assert bundled.recipe == named.recipe
    assert np.abs(bundled.features - named.features).max() < 1e-3


def test_features_of_another_recipe_are_refused_everywhere(lab, scorer, tmp_path):
    cli("mil-train", "extract", lab.slide(12), "--out", tmp_path / "other", *WIDER)
    assert "another recipe" in scorer.score(tmp_path / "other" / "slide_12.h5").message
    mixed = shutil.copytree(lab.features(0).parent, tmp_path / "mixed")
    shutil.copy(tmp_path / "other" / "slide_12.h5", mixed)
    given = "--features", mixed, "--labels", lab.folder / "labels.csv", "--out", tmp_path / "out"
    for command in (["baseline"], ["evaluate", lab.checkpoint]):
        assert "different recipes" in cli("mil-train", *command, *given, status=1).stderr
    assert not (tmp_path / "out").exists()


def test_clam_and_trident(shared):
    folder = shared / "data" / "peer_features"
    (clam,), (trident,) = (
        [read_features(source) for source in find_features(folder / tool)] for tool in ("clam", "trident")
    )
    assert (clam.features.shape, clam.layout.size, clam.layout.coords[0].tolist()) == ((50, 1024), 256, [320, 838])
    assert (trident.features.shape, trident.layout.size, trident.peer.patch_um) == ((58, 1024), 256, 128)
    assert np.array_equal(read(folder / "clam" / "pt_files" / "cmu-1-small-region.pt").features, clam.features)
    assert len(find_features(shared / "data" / "tcga_lung" / "features.npz")) == 958


def test_stamp_coordinates_are_microns(scorer, tmp_path):
    path = write_h5(tmp_path / "a.h5", "feats", ROWS.astype(np.float16), tile_size_um=64.0, tile_size_px=64)
    layout = read(path, mpp=0.5).layout
    assert (layout.coords[1].tolist(), layout.size) == ([128, 0], 128)
    assert "no recipe" in scorer.score(path, tmp_path).quality.reasons[0]
    assert read_csv(tmp_path / "a" / "patches.csv")[1]["x"] == ""
    assert (tmp_path / "a" / "heatmap.png").exists()
    assert "256 µm" in scorer.score(write_h5(tmp_path / "b.h5", "feats", tile_size_um=256.0)).message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_are_read_as_torch_reads_them(tmp_path, dtype):
    tensor = torch.from_numpy(ROWS).to(dtype).T[3:, 1:]
    torch.save(tensor, tmp_path / "a.pt")
    assert np.array_equal(read(tmp_path / "a.pt").features, tensor.float().numpy())


def test_a_numpy_array_in_a_pt_file_and_old_stamp_coordinates(tmp_path):
    torch.save(np.asfortranarray(ROWS.astype(np.float16)), tmp_path / "a.pt")
    assert np.array_equal(read(tmp_path / "a.pt").features, ROWS)
    layout = read(write_h5(tmp_path / "b.h5", "feats", coords=np.c_[np.arange(6), np.ones(6)] * 224), mpp=0.5).layout
    assert (layout.coords[2].tolist(), layout.size) == ([1024, 512], 512)


@pytest.mark.parametrize("other", [{"extractor": "uni"}, {"tile_size_um": 128.0}, {"tile_size_px": 256}])
def test_other_tools_features_mix_only_if_they_state_one_recipe(tmp_path, other):
    given, usual = write_bags(tmp_path), {"extractor": "ctranspath", "tile_size_um": 256.0, "tile_size_px": 224}
    for path in list((tmp_path / "features").iterdir()):
        write_h5(path.with_suffix(".h5"), "feats", np.load(path), **usual)
        path.unlink()
    cli("mil-train", "baseline", *given, "--out", tmp_path / "run")
    odd = write_h5(tmp_path / "features" / "s5.h5", "feats", ROWS[:, :16], **usual | other)
    assert "different recipes" in cli("mil-train", "baseline", *given, "--out", tmp_path / "b", status=1).stderr
    if "extractor" in other:
        cli("mil-export", tmp_path / "run" / "model.pt", "--out", tmp_path / "m.mil")
        with Scorer(tmp_path / "m.mil") as scorer:
            assert "encoder uni against ctranspath" in scorer.score(odd).message


def test_tridents_encoder_and_clams_level_count_as_recipe(tmp_path):
    for folder in ("h5_files", "patches"):
        (tmp_path / folder).mkdir()
    for name, downsample in (("a", 1), ("b", 4)):
        write_h5(tmp_path / "patches" / f"{name}.h5", coords_attrs={"patch_size": 256, "downsample": [downsample] * 2})
        write_h5(tmp_path / "h5_files" / f"{name}.h5")
        with h5py.File(write_h5(tmp_path / f"{name}.h5"), "r+") as file:
            file["features"].attrs["encoder"] = f"uni_v{downsample}"
    for folder, said in (
        (tmp_path / "h5_files", "patch_px 256 against 1024"),
        (tmp_path, "encoder uni_v1 against uni_v4"),
    ):
        assert read(folder / "a.h5").peer.differences(read(folder / "b.h5").peer) == said


def test_a_pickle_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(Payload()))
    np.save(tmp_path / "b.npy", np.array([Payload()], object))
    for name in ("a.pt", "b.npy"):
        with pytest.raises(InputError):
            read(tmp_path / name)
    cli("mil-export", tmp_path / "a.pt", "--out", tmp_path / "m.mil", status=1)
    assert not (tmp_path / "ran").exists()


def test_an_npz_holds_one_slide_or_many(scorer, tmp_path):
    np.savez(tmp_path / "one.npz", features=ROWS, coords=np.arange(12).reshape(6, 2))
    np.savez(tmp_path / "many.npz", **{"a": ROWS, "../b.svs": ROWS[:2]})
    results = scorer.score_many([tmp_path / "one.npz", tmp_path / "many.npz"], tmp_path / "out")
    assert [(result.slide_id, result.patches) for result in results] == [("one", 6), ("a", 6), ("b", 2)]


@pytest.mark.parametrize(
    ("features", "said"),
    [(ROWS * np.nan, "NaN"), (ROWS[:0], "no patches"), (ROWS[:, :100], "100 features"), (ROWS[0], "a row per patch")],
)
def test_bad_features_are_an_error_naming_the_file(scorer, tmp_path, features, said):
    result = scorer.score(write_h5(tmp_path / "a.h5", features=features))
    assert result.label is None
    assert said in result.message
    assert "a.h5" in result.message


def test_a_newer_feature_file_is_refused(lab, tmp_path):
    with h5py.File(shutil.copy(lab.features(0), tmp_path / "a.h5"), "r+") as file:
        file.attrs["format_version"] = 5
    with pytest.raises(InputError, match="upgrade"):
        read(tmp_path / "a.h5")


def test_a_model_of_trident_features_scores_slides_once_its_recipe_is_stated(lab, tmp_path):
    (tmp_path / "trident").mkdir()
    cli("mil-train", "extract", lab.folder / "slides", "--out", tmp_path / "plain", *SMALL, "--recipe", "plain")
    for number in range(18):
        bag = read(tmp_path / "plain" / lab.features(number).name)
        stated = {"patch_size": 64, "patch_size_level0": 64.0, "target_magnification": 10.0}
        write_h5(
            tmp_path / "trident" / lab.features(number).name,
            "features",
            bag.features.astype(np.float16),
            bag.layout.coords,
            stated,
        )
    given = "--labels", lab.folder / "labels.csv", "--config", lab.folder / "quick.toml"
    cli("mil-train", "baseline", "--features", tmp_path / "trident", *given, "--out", tmp_path)
    cli("mil-export", tmp_path / "model.pt", "--out", tmp_path / "m.mil")
    with Scorer(tmp_path / "m.mil") as heads_only:
        assert heads_only.score(tmp_path / "trident" / "slide_13.h5").label == "tumor"
        assert "--encoder NAME --patch-um X --patch-px N" in heads_only.score(lab.slide(13)).message
    cli("mil-export", tmp_path / "model.pt", "--out", tmp_path / "m.mil", *SMALL, "--precision", "fp32")
    with Scorer(tmp_path / "m.mil") as stated:
        for number in (12, 13):
            from_file = stated.score(tmp_path / "trident" / lab.features(number).name)
            assert stated.score(lab.slide(number)).probabilities == pytest.approx(from_file.probabilities, abs=0.02)
            assert not any("recipe" in reason for reason in from_file.quality.reasons)
