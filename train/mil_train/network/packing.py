"""How rows of patches make up bags: one whole bag when a slide is scored, and several in a training step.

Shapes: B bags, N rows in all, R and K any.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mil_engine.core.arrays import Floats


def uploaded(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return torch.from_numpy(values).to(device, non_blocking=True)


class Packing:
    """All rows are one bag. This is the form that is exported."""

    bags = 1
    in_bf16 = False
    """Whether the rows came in bf16, so that later products may be in it too."""

    def lengths(self, rows: Tensor) -> list[int]:
        """How many of the rows each bag has."""
        return [len(rows)]

    def sizes(self, rows: Tensor) -> Tensor:
        """[B, 1]: how many patches each bag stands for."""
        return torch.ones_like(rows[:, :1]).sum(0, keepdim=True)

    def row_shares(self, rows: Tensor) -> Tensor:
        """What broadcasts with [N, 1]: the share of its bag that each row stands for."""
        return 1 / self.sizes(rows)

    def apart(self, scores: Tensor) -> Tensor:
        """[R, N] to [B R, N]: a copy for each bag, with -∞ at the other bags' rows."""
        return scores

    def softmax(self, scores: Tensor) -> Tensor:
        """Over each bag's patches: [B R, N] from the same, or [B, N] from [1, N]."""
        return scores.softmax(1)

    def mean(self, values: Tensor) -> Tensor:
        """[N, K] to [B, K]"""
        return values.mean(0, keepdim=True)

    def amax(self, values: Tensor) -> Tensor:
        """[N, K] to [B, K]"""
        return values.amax(0, keepdim=True)

    def to_rows(self, values: Tensor) -> Tensor:
        """[B, K] to what broadcasts with [N, K]: each row gets its bag's."""
        return values


ONE_BAG = Packing()


class Packed(Packing):
    """Bags end to end. A row of a sampled bag counts for several patches, so that pooling estimates the whole bag's."""

    def __init__(self, rows: Tensor, counts: Sequence[Floats]) -> None:
        self.bags, self.counts, self.in_bf16, device = len(counts), counts, rows.dtype == torch.bfloat16, rows.device
        self.patches = np.array([each.sum() for each in counts]).round()
        """[B], on the host: `sizes`."""
        owners = np.repeat(np.arange(self.bags), [len(each) for each in counts])
        own_shares = np.concatenate(counts) / self.patches[owners]
        tables = np.zeros((3, self.bags, len(owners)), np.float32)
        tables[1:] = -np.inf
        tables[:, owners, np.arange(len(owners))] = own_shares, np.log(own_shares), 0 * own_shares
        on_device = uploaded(tables, device)
        self.shares, self._log_shares, self._outside = on_device[0], on_device[1], on_device[2]
        self.owners = uploaded(owners, device)
        self.weights = uploaded(own_shares[:, None] * np.float32(len(owners) / self.bags), device)
        """[N, 1]: with these, a mean over the rows is the mean over the bags of each bag's mean."""

    def lengths(self, rows: Tensor) -> list[int]:
        return [len(each) for each in self.counts]

    def sizes(self, rows: Tensor) -> Tensor:
        return uploaded(self.patches[:, None], rows.device)

    def row_shares(self, rows: Tensor) -> Tensor:
        return self.shares.sum(0)[:, None]

    def apart(self, scores: Tensor) -> Tensor:
        return (scores + self._outside[:, None]).flatten(0, 1)

    def softmax(self, scores: Tensor) -> Tensor:
        if len(scores) == 1:
            return (scores + self._log_shares).softmax(1)
        return (scores.reshape(self.bags, -1, scores.shape[1]) + self._log_shares[:, None]).flatten(0, 1).softmax(1)

    def mean(self, values: Tensor) -> Tensor:
        return self.shares @ values

    def amax(self, values: Tensor) -> Tensor:
        return (values.T + self._outside[:, None]).amax(2)

    def to_rows(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.owners)
