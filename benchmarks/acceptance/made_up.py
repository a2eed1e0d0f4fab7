"""A small bundle of seeded weights, for a machine with no model and no PyTorch. It knows nothing."""

import numpy as np
import onnx
from onnx.numpy_helper import from_array

from mil_engine.backends.ort import OrtEncoder, OrtHeads
from mil_engine.core.storage import file_sha256
from mil_engine.model.bundle import HEAD, PROBES, Manifest, encoder_file, write_manifest
from mil_engine.model.recipe import Recipe
from mil_engine.model.summary import FeatureSummary
from mil_engine.model.task import Calibration, Task
from mil_engine.patching.patches import patches_of
from synthetic import Lesion, draw_tissue

PX, WIDTH = 224, 64
RECIPE = Recipe(
    encoder="made up",
    weights_sha256="",
    width=WIDTH,
    mean=(0, 0, 0),
    std=(1, 1, 1),
    patch_um=128,
    patch_px=PX,
    tissue_rule="stain-3",
    stain="levels-1",
)
ENCODER_GRAPH = """
encoder (uint8[n, {px}, {px}, 3] patches) => (float[n, {width}] features) {{
    values = Cast <to = 1> (patches)
    planes = Transpose <perm = [0, 3, 1, 2]> (values)
    centred = Sub (planes, middle)
    small = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (centred)
    reduced = Cast <to = {type}> (small)
    responses = Conv <strides = [4, 4]> (reduced, filters)
    maps = Relu (responses)
    exact = Cast <to = 1> (maps)
    features = ReduceMean <axes = [2, 3], keepdims = 0> (exact)
}}"""
HEAD_GRAPH = """
head (float[n, {width}] features) => (float[1, 2] bag_logits, float[n, 1] patch_scores, float[n] attention) {{
    evidence = Gemm (features, direction, offset)
    patch_scores = Sigmoid (evidence)
    row = Transpose (evidence)
    tempered = Mul (row, mildness)
    weights = Softmax <axis = 1> (tempered)
    attention = ReduceMean <axes = [0], keepdims = 0> (weights)
    pooled = MatMul (weights, evidence)
    bag_logits = MatMul (pooled, classes)
}}"""


def _save(path, text, **weights):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(from_array(value, name) for name, value in weights.items())
    onnx.save(model, path)


def write_bundle(folder):
    folder.mkdir()
    filters = np.random.default_rng(0).normal(0, 0.01, (WIDTH, 3, 4, 4))
    for precision, dtype in (("fp32", "float32"), ("fp16", "float16")):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        text = ENCODER_GRAPH.format(px=PX, width=WIDTH, type=kind)
        _save(folder / encoder_file(precision), text, middle=np.array(180, np.float32), filters=filters.astype(dtype))
    picture = draw_tissue(0, 4 * PX, 4 * PX, Lesion(2 * PX, 2 * PX, PX))
    probes = picture.reshape(4, PX, 4, PX, 3).swapaxes(1, 2).reshape(-1, PX, PX, 3)
    features = OrtEncoder(folder / encoder_file("fp32")).encode(patches_of(probes))
    direction = 0.5 / (WIDTH * features.std(axis=0)[:, None] + 1)
    offset, classes = -3 - features.mean(axis=0) @ direction, np.array([[0, 0.5]], np.float32)
    weights = {
        "direction": direction,
        "offset": offset,
        "classes": classes,
        "mildness": np.full((1, 1), 0.25, np.float32),
    }
    _save(folder / HEAD, HEAD_GRAPH.format(width=WIDTH), **weights)
    logits = OrtHeads(folder / HEAD).run(features).bag_logits
    np.savez(folder / PROBES, patches=probes, features=features, bag_logits=logits)
    manifest = Manifest(
        task=Task(classes=["normal", "tumor"], has_negative=True),
        calibration=Calibration(bias=[0, 0]),
        summary=FeatureSummary(mean=features.mean(axis=0).tolist(), sd=[1] * WIDTH, usual_distance=1, limit=100),
        recipe=RECIPE,
        precisions=["fp16", "fp32"],
        files={path.name: file_sha256(path) for path in folder.iterdir()},
    )
    write_manifest(folder, manifest)
    return folder
