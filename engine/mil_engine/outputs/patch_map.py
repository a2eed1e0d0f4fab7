"""A result's `PatchMap`: from its evidence, or from the files of a slide that was scored earlier."""

import io
from functools import partial
from pathlib import Path

import numpy as np

from mil_engine.model.task import Task
from mil_engine.outputs.shown import Shown
from mil_engine.scoring.patch_map import PatchMap


def fresh_map(shown: Shown) -> PatchMap:
    evidence, layout = shown.evidence, shown.evidence.layout
    scores = dict(zip(evidence.task.scored, evidence.heads.patch_scores.T, strict=True))
    coords, size = (layout.coords, layout.size) if layout and layout.in_pixels else (None, None)
    draw = shown.heatmap.png if layout else None
    return PatchMap(scores, evidence.heads.attention, evidence.exact, coords, size, draw)


def stored_map(folder: Path, task: Task) -> PatchMap:
    """Format 1 has no `exact` column."""
    rows = (folder / "patches.csv").read_bytes().partition(b"\r\n")[2]
    table = np.genfromtxt(io.BytesIO(rows), delimiter=",", ndmin=2)
    attention, *rest = table[:, 3:].astype(np.float32).T
    exact = rest[len(task.scored)] > 0 if len(rest) > len(task.scored) else np.ones(len(table), bool)
    coords, size = (None, None) if np.isnan(table[0, 2]) else (table[:, :2].astype(np.int64), int(table[0, 2]))
    picture = folder / "heatmap.png"
    draw = partial(bytes, picture.read_bytes()) if picture.exists() else None
    return PatchMap(dict(zip(task.scored, rest, strict=False)), attention, exact, coords, size, draw)
