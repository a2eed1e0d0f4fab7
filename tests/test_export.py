"""Export: every backbone and encoder family, the checks that stop it, and int8."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from helpers import cli
from mil_engine import Runtime, Scorer
from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.ort import OrtEncoder, OrtHeads
from mil_engine.core.errors import BackendError, ModelError
from mil_engine.model.bundle import Bundle
from mil_engine.model.parity import PROBABILITY_LIMITS
from mil_engine.model.summary import FeatureSummary
from mil_engine.model.task import Calibration, Task
from mil_engine.patching.patches import patches_of
from mil_export import export
from mil_export.checks import BAG_SIZES, check_encoder, check_head, failure
from mil_export.heads import export_head
from mil_export.slides import choose_slides
from mil_train.config import ModelConfig
from mil_train.extraction import tracing
from mil_train.extraction.encoders import load
from mil_train.extraction.encoders.build import build_timm
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.presets import PRESETS
from mil_train.extraction.encoders.probes import probe_patches
from mil_train.network.checkpoint import Checkpoint, Description
from mil_train.network.ensemble import Blend, Ensemble
from mil_train.network.model import Network

BINARY, SUBTYPES = (
    Task(classes=["normal", "tumor"], has_negative=True),
    Task(classes=["a", "b", "c"], has_negative=False),
)


def untrained(backbone, task, features=24, **settings):
    torch.manual_seed(0)
    model = ModelConfig(**{"width": 32, "patch_vote": "auto"} | settings)
    summary = FeatureSummary(mean=[0.5] * features, sd=[2] * features, usual_distance=0, limit=1)
    calibration = Calibration(bias=[0] * len(task.classes))
    about = Description(
        method="baseline",
        backbone=backbone,
        model=model,
        task=task,
        calibration=calibration,
        summary=summary,
        recipe=None,
    )
    blend = Blend(features, task) if model.patch_vote == "auto" else None
    return Checkpoint(about, Ensemble([Network(features, task, backbone, model)], blend).eval().requires_grad_(False))


@pytest.mark.parametrize(
    ("backbone", "task", "settings"),
    [
        ("abmil", SUBTYPES, {}),
        ("abmil", Task(classes=["normal", "itc", "macro"], has_negative=True), {}),
        ("clam", BINARY, {"patch_vote": 0.5}),
        ("dsmil", SUBTYPES, {}),
        ("transmil", BINARY, {"width": 128}),
        ("dtfd", BINARY, {}),
        ("dtfd", SUBTYPES, {"distil": "maxmins"}),
        ("maxpool", BINARY, {"patch_pooling": "max"}),
    ],
)
def test_each_backbone_exports_matches_and_builds(tmp_path, backbone, task, settings):
    checkpoint, path = untrained(backbone, task, **settings), tmp_path / "head.onnx"
    export_head(checkpoint.ensemble, 24, path)
    assert not failure(check_head(checkpoint, path, (*BAG_SIZES, 50_000)))
    out = OrtHeads(path).run(np.random.default_rng(0).random((7, 24), np.float32))
    assert (out.bag_logits.shape, out.patch_scores.shape) == ((1, len(task.classes)), (7, len(task.scored)))
    assert out.attention.sum() == pytest.approx(1, abs=1e-5)
    assert len(tensorrt.build_engine(path, 10_000, 200_000, False, None)) > 1000


def test_a_cnn_projection_exports(tmp_path):
    checkpoint, path = untrained("abmil", BINARY, 3072, projection="cnn", encoder="led"), tmp_path / "head.onnx"
    export_head(checkpoint.ensemble, 3072, path)
    assert not failure(check_head(checkpoint, path, BAG_SIZES))


def test_the_bundle_is_as_documented_and_names_no_slide_or_path(lab):
    manifest = json.loads((lab.bundle / "manifest.json").read_text())
    assert manifest["recipe"]["patch_um"] == 64
    assert all(check["error"] <= check["limit"] for check in manifest["parity"])
    head, encoder = (onnx.load(lab.bundle / name).graph for name in ("head.onnx", "encoder.onnx"))
    assert [port.name for port in (*head.input, *head.output)] == [
        "features",
        "bag_logits",
        "patch_scores",
        "attention",
    ]
    assert encoder.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    for path in (lab.checkpoint, *lab.bundle.iterdir()):
        assert not any(secret in path.read_bytes() for secret in (b"slide_0", b"site-packages", bytes(lab.folder)))


def test_a_mismatch_writes_nothing_and_keeps_the_old_bundle(tmp_path, monkeypatch):
    untrained("abmil", BINARY).save(tmp_path / "model.pt")
    out = tmp_path / "m.mil"
    export.export(tmp_path / "model.pt", out)
    (out / "notes.txt").write_text("mine")
    before = Bundle.open(out).hash
    with monkeypatch.context() as broken:
        wrong = untrained("maxpool", BINARY).ensemble
        broken.setattr(export, "export_head", lambda _, width, path: export_head(wrong, width, path))
        assert "nothing was written" in cli("mil-export", tmp_path / "model.pt", "--out", out, status=1).stderr
    assert Bundle.open(out).hash == before
    untrained("maxpool", BINARY).save(tmp_path / "model.pt")
    export.export(tmp_path / "model.pt", out)
    assert Bundle.open(out).hash != before
    assert (tmp_path / "m.earlier.mil" / "notes.txt").read_text() == "mine"
    (out / "notes.txt").write_text("mine too")
    export.export(tmp_path / "model.pt", out)
    assert (out / "notes.txt").read_text() == "mine too"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.earlier.mil", "m.mil", "model.pt"]
    assert "not a bundle" in cli("mil-export", tmp_path / "model.pt", "--out", tmp_path, status=2).stderr


def test_a_damaged_or_newer_checkpoint_is_refused(lab, tmp_path):
    content = bytearray(lab.checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged.pt").write_bytes(content)
    torch.save(torch.load(lab.checkpoint) | {"format_version": 5}, tmp_path / "newer.pt")
    for name, said in (("damaged.pt", "damaged"), ("newer.pt", "upgrade")):
        with pytest.raises(ModelError, match=said):
            Checkpoint.load(tmp_path / name)


def test_local_weights_serve_offline_and_other_weights_are_refused(lab, tmp_path, monkeypatch):
    save_file(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), tmp_path / "same.safetensors")
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "other.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _, recipe = load.load_encoder(EncoderChoice("resnet18", 64, 64, tmp_path / "same.safetensors"))
    assert recipe == Bundle.open(lab.bundle).recipe
    done = cli("mil-export", lab.checkpoint, "--out", tmp_path / "m.mil", "--weights", tmp_path / "other.pth", status=1)
    assert "not the one trained with" in done.stderr
    with pytest.raises(ModelError, match=r"accept its terms at https://huggingface.co/MahmoodLab/UNI "):
        monkeypatch.setattr(load, "build_encoder", lambda name, weights: open(tmp_path / "refused"))  # noqa: SIM115, PTH123
        load.load_encoder(EncoderChoice("uni"))


def test_a_real_vit_matches_its_library_exports_with_external_weights_and_builds(tmp_path, monkeypatch):
    network, recipe = load.load_encoder(EncoderChoice("hf-hub:facebook/dinov2-small", patch_px=112, recipe="plain"))
    probes = probe_patches(112)[:4]
    images = (
        torch.from_numpy(probes).permute(0, 3, 1, 2) / 255 - torch.tensor(recipe.mean)[:, None, None]
    ) / torch.tensor(recipe.std)[:, None, None]
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(images).pooler_output.numpy()
    monkeypatch.setattr(tracing, "INLINE_BYTES", 1000)
    tracing.export_encoder(network, 112, tmp_path / "encoder.onnx")
    assert (tmp_path / "encoder.onnx.data").stat().st_size > 80e6
    assert np.abs(OrtEncoder(tmp_path / "encoder.onnx").encode(patches_of(probes)) - expected).max() < 1e-3
    assert len(tensorrt.build_engine(tmp_path / "encoder.onnx", 64, 256, True, None)) > 80e6


@pytest.mark.parametrize(
    ("name", "millions", "width"),
    [
        ("gigapath", 1135, 1536),
        ("uni", 303, 1024),
        ("uni2", 681, 1536),
        ("virchow", 631, 2560),
        ("virchow2", 631, 2560),
        ("h-optimus-0", 1135, 1536),
    ],
)
def test_gated_presets_have_their_published_size_and_export(tmp_path, name, millions, width):
    preset = PRESETS[name]
    with torch.device("meta"):
        assert (
            round(sum(weight.numel() for weight in build_timm(preset, pretrained=False).parameters()) / 1e6) == millions
        )
    shallow = replace(preset, arguments={**preset.arguments, "depth": 1, "init_values": 1.0})
    network = PatchEncoder(build_timm(shallow, pretrained=False), preset).eval().requires_grad_(False)
    probes = probe_patches(preset.patch_px)[:2]
    expected = network(torch.from_numpy(probes)).numpy()
    assert expected.shape == (2, width)
    tracing.export_encoder(network, preset.patch_px, tmp_path / "encoder.onnx")
    assert not failure([check_encoder(tmp_path / "encoder.onnx", probes, expected, "fp32")])
    if name == "virchow2":  # registers, SwiGLU and both poolings: the family's hardest
        tracing.export_encoder(network.in_precision("bf16"), preset.patch_px, tmp_path / "bf16.onnx")
        assert len(tensorrt.build_engine(tmp_path / "bf16.onnx", 64, 256, True, None)) > 10e6


@pytest.mark.parametrize(("name", "family"), [("phikon", "ViT"), ("phikon-v2", "Dinov2"), ("midnight", "Dinov2")])
def test_transformers_presets_load_from_local_weights(tmp_path, name, family):
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    first, second = (load.load_encoder(EncoderChoice(name, weights=tmp_path))[1] for _ in range(2))
    assert (first, first.width) == (second, 768)


def test_int8_is_checked_on_other_slides_is_the_cpus_default_and_builds(lab, tmp_path, monkeypatch):
    (slides := tmp_path / "slides").mkdir()
    for number in range(2):
        shutil.copy(lab.slide(number), slides)
    untrained("abmil", BINARY, features=1024).save(tmp_path / "model.pt")
    monkeypatch.setitem(PRESETS, "resnet50", replace(PRESETS["resnet50"], precisions=()))  # tested elsewhere
    given = tmp_path / "model.pt", "--out", tmp_path / "m.mil", "--precision", "int8"
    given += "--encoder", "resnet50", "--patch-um", 96, "--patch-px", 96
    cli("mil-export", *given, status=2)
    cli("mil-export", *given, "--calibrate", slides, "--check-slides", slides, status=2)
    cli("mil-export", *given, "--calibrate", slides, "--trt")
    manifest = Bundle.open(tmp_path / "m.mil").manifest
    assert any("int8" in check.what and "on 1 slides" in check.what for check in manifest.parity)
    assert "encoder.int8.plan" in manifest.files
    with Scorer(tmp_path / "m.mil") as default, Scorer(tmp_path / "m.mil", Runtime("onnxruntime")) as emulating:
        assert default.backend.precision == "int8"
        expected = emulating.score(lab.slide(13))
    assert expected.precision == "fp32"
    cli("mil-train", "extract", lab.slide(13), "--encoder", tmp_path / "m.mil", "--out", tmp_path / "features")
    with h5py.File(tmp_path / "features" / "slide_13.h5") as stored:
        assert stored.attrs["precision"] != "int8"
    for backend in ("openvino", "onnxruntime"):
        with Scorer(tmp_path / "m.mil", Runtime(backend, "int8")) as quantised:
            assert quantised.score(lab.slide(13)).probabilities == pytest.approx(expected.probabilities, abs=0.02)

    with monkeypatch.context() as drifting:  # within the general limit, but not what export saw
        drifting.setenv("MIL_CACHE", str(tmp_path / "cache"))
        drifting.setattr("mil_engine.backends.ways.feature_error", lambda *_: 0.69)
        with pytest.raises(BackendError, match="stray from fp32"):
            Scorer(tmp_path / "m.mil", Runtime("openvino", "int8"))

    monkeypatch.setitem(PROBABILITY_LIMITS, "int8", 1e-9)
    monkeypatch.setattr(export, "quantise", lambda exact, out, *_: shutil.copy(tmp_path / "m.mil" / out.name, out))
    done = cli("mil-export", given[0], *given[3:], "--out", tmp_path / "n.mil", "--calibrate", slides, status=1)
    assert "worst probability" in done.stderr
    assert not (tmp_path / "n.mil").exists()


def test_export_tries_int8_on_the_runs_own_slides_and_goes_on_without_it(lab, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "resnet18", replace(PRESETS["resnet18"], precisions=()))  # tested elsewhere
    chosen = choose_slides(lab.checkpoint, None, None, wants_int8=True, requires_int8=False)
    assert sorted(source.path for source in (*chosen.fitted, *chosen.held_out.sources)) == [*map(lab.slide, range(12))]
    monkeypatch.setattr("mil_export.slides.MOST_FITTED", 1)
    monkeypatch.setattr("mil_export.slides.MOST_HELD_OUT", 2)
    monkeypatch.setattr("mil_export.int8.sample.MOST", 16)
    cli("mil-export", lab.checkpoint, "--out", tmp_path / "a.mil")
    assert Bundle.open(tmp_path / "a.mil").manifest.precisions == ["int8", "fp32"]

    monkeypatch.setitem(PROBABILITY_LIMITS, "int8", 1e-9)
    monkeypatch.setattr(export, "quantise", lambda exact, out, *_: shutil.copy(tmp_path / "a.mil" / out.name, out))
    assert "Leaving out int8" in cli("mil-export", lab.checkpoint, "--out", tmp_path / "b.mil").stderr
    manifest = Bundle.open(tmp_path / "b.mil").manifest
    assert (manifest.precisions, manifest.int8_error) == (["fp32"], None)
    assert "encoder.int8.onnx" not in manifest.files
