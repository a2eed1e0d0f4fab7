"""`patches.csv`"""

import numpy as np

from mil_engine.outputs.shown import Shown
from mil_engine.outputs.text import csv_text


def patches_csv(shown: Shown) -> bytes:
    heads, layout, names = shown.evidence.heads, shown.evidence.layout, shown.evidence.task.scored
    header = csv_text([["x", "y", "size", "attention", *(f"score_{name}" for name in names), "exact", "focus"]])
    values = np.c_[heads.attention, heads.patch_scores, shown.evidence.exact]
    line = ",,"
    if layout and layout.in_pixels:
        values, line = np.c_[layout.coords, values], f"%d,%d,{layout.size}"
    line += ",%.7g" * (1 + len(names)) + ",%d,"
    if layout and layout.focus is not None:
        values, line = np.c_[values, layout.focus], line + "%.3f"
    line += "\r\n"
    return (header + (line * len(values)) % tuple(values.ravel().tolist())).encode()
