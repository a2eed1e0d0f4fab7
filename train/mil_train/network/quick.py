"""Quicker forms of the operations that make up most of a training step on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

BF16_ROWS = 64


def bf16_linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The product is in bf16, and the result in fp32."""
    padded = pad(rows.bfloat16(), (0, 0, 0, -len(rows) % BF16_ROWS))  # each new shape has a kernel compiled for it
    return linear(padded, weight.bfloat16())[: len(rows)].float() + bias


def dropout(h: Tensor, rate: float) -> Tensor:
    """The random numbers are most of its cost, so each serves eight values. The rate goes in 256ths."""
    cut = min(round(256 * rate), 255)
    draws = torch.empty(len(h), h.shape[1] // 8, dtype=torch.int64, device=h.device).random_(-(1 << 63), None)
    return h * draws.view(torch.uint8).float().ge_(cut).mul_(256 / (256 - cut))
