"""How far reduced-precision features may stray from fp32's."""

import numpy as np

from mil_engine.core.arrays import Floats
from mil_engine.core.precision import Precision

FEATURE_LIMITS: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.06, "bf16": 0.06, "int8": 0.7}
PROBABILITY_LIMITS: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.01, "bf16": 0.01, "int8": 0.02}


def feature_error(found: Floats, reference: Floats) -> float:
    """The worst patch's error, as a share of the typical distance from a patch to the mean; infinite for NaN.

    Plain cosines are near 1 for any two patches. An error of e is a centred cosine of about 1 - e² / 2.
    """
    if found.shape != reference.shape or not np.isfinite(found).all():
        return float("inf")
    spread = np.sqrt(reference.var(axis=0, dtype=np.float64).sum())
    return float(np.linalg.norm(found.astype(np.float64) - reference, axis=1).max() / spread)
