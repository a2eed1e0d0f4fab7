"""Choosing the integers: a step for a tensor, and the weights that best restore a layer's fp32 output."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mil_export.int8.graph import Batches
from mil_export.int8.layers import Layer

WEIGHT_LEVELS = 63  # with 8-bit weights, a processor without VNNI overflows its 16-bit sums
# Shares of the mean input variance, which hold a weight near fp32's where the sample says little about it. The
# second grows with the weights to be fitted per row of the sample.
RIDGE, SCARCITY_RIDGE = 0.01, 1.0
HEADROOM = 1.15  # for slides that are stained more strongly than the sample
RANGE_VALUES = 2_000_000
BLOCK = 128


@dataclass(frozen=True)
class Rounded:
    integers: Tensor
    """int8 [outputs, inputs]"""
    steps: Tensor
    bias: Tensor

    def matrix(self) -> Tensor:
        return self.integers * self.steps[:, None]


def tensor_step(batches: Batches, levels: int) -> float:
    """A little over the step with the least squared error, which may clip the rarest values."""
    stride = sum(batch.size for batch in batches) // RANGE_VALUES | 1
    values = torch.from_numpy(np.concatenate([batch.ravel()[::stride] for batch in batches]))
    widest = max(max(batch.max(), -batch.min()) for batch in batches) / levels or 1

    def error(step: float) -> float:
        return float(((values / step).round().clamp(-levels, levels) * step - values).square().sum())

    return HEADROOM * float(min(widest * np.geomspace(0.25, 1, 13), key=error))


def round_with_feedback(weights: Tensor, covariance: Tensor) -> Tensor:
    """Round [outputs, inputs] an input at a time, letting those still to come make up for each error (as in GPTQ).

    With covariance = RᵀR the output's squared error is |R (w - q)|², and R is triangular: so go from its last row up.
    """
    order = covariance.diagonal().argsort()  # the strongest inputs are rounded first, with the most left to help them
    factor = torch.linalg.cholesky(covariance[order][:, order], upper=True)
    feedback = (factor / factor.diagonal()[:, None]).float()
    wanted = weights.T[order]
    integers, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for end in range(len(wanted), 0, -BLOCK):
        start = max(end - BLOCK, 0)
        targets = wanted[start:end] + feedback[start:end, end:] @ errors[end:]
        for row in reversed(range(start, end)):
            target = targets[row - start] + feedback[row, row + 1 : end] @ errors[row + 1 : end]
            integers[row] = target.round().clamp(-WEIGHT_LEVELS, WEIGHT_LEVELS)
            errors[row] = wanted[row] - integers[row]
    return integers[order.argsort()].T


def fit_layer(layer: Layer, inputs: Batches, outputs: Batches) -> Rounded:
    """Fit from the int8 network's `inputs` to the fp32 network's `outputs`, so as to undo earlier layers' errors."""
    matrix, count = layer.matrix(), 0
    x_origin, y_origin = layer.input_rows(inputs[-1]).mean(0), layer.output_rows(outputs[-1]).mean(0)
    x_sum, y_sum = torch.zeros_like(x_origin), torch.zeros_like(y_origin)
    xx, xy = (torch.zeros(matrix.shape[1], width, dtype=torch.float64) for width in reversed(matrix.shape))
    for batch, expected in zip(inputs, outputs, strict=True):
        x, y = layer.input_rows(batch) - x_origin, layer.output_rows(expected) - y_origin  # keeps fp32 sums accurate
        xx += x.T @ x
        xy += x.T @ y
        x_sum, y_sum, count = x_sum + x.sum(0), y_sum + y.sum(0), count + len(x)
    xx -= x_sum.outer(x_sum / count)
    xy -= x_sum.outer(y_sum / count)
    unexplained = xy - xx @ matrix.T.double()
    ridge = RIDGE + SCARCITY_RIDGE * len(xx) / count
    xx.diagonal().add_(ridge * xx.diagonal().mean() or 1)
    matrix = matrix + torch.linalg.solve(xx, unexplained).T.float()

    steps = matrix.abs().amax(1).clamp(min=1e-6 * float(matrix.abs().max()) or 1) / WEIGHT_LEVELS
    integers = round_with_feedback(matrix / steps[:, None], xx)
    bias = y_origin + y_sum / count - steps * (integers @ (x_origin + x_sum / count))
    return Rounded(integers.to(torch.int8), steps, bias)
