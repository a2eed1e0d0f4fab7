"""The features as training sees them: standardised, and damped along the directions that stain and focus move them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_engine.model.summary import FeatureSummary
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.network.model import Network

DAMPED_DIRECTIONS = 256
BF16_FROM_FEATURES = 128


class ScaledBags:
    """A patch x becomes z - z V Vᵀ, with z = (x - mean) / sd and V the `damping` [D, k]. Without twins, k is 0.

    A direction in which twins differ with variance v shrinks by √(1 + strength · v). Under weight decay, that
    charges a network for whatever part of its score another scanner would move.
    """

    def __init__(
        self, store: BagStore, slides: Sequence[Slide], summary: FeatureSummary, config: Config, device: torch.device
    ) -> None:
        self.store, self.device = store, device
        # A CPU that has bf16 does the projection several times faster in that, and training does not mind.
        in_bf16 = device.type == "cpu" and store.width >= BF16_FROM_FEATURES and torch.cpu._is_avx512_bf16_supported()
        self.dtype = torch.bfloat16 if in_bf16 else torch.float32
        self.mean, self.sd = torch.tensor(summary.mean), torch.tensor(summary.sd)
        self.damping = torch.zeros(store.width, 0)
        self.twinned = [slide for slide in slides if config.model.damping and store.moments[slide.source].shifts]
        if self.twinned:
            self._fit_damping(self.twinned, config.model.damping)
        self.mean, self.sd, self.damping = (each.to(self.device) for each in (self.mean, self.sd, self.damping))

    def _fit_damping(self, slides: Sequence[Slide], strength: float) -> None:
        moved, count = torch.zeros(self.store.width, self.store.width), 0
        for _, bag in self.store.bags(slides):
            assert bag.twins
            moves = torch.from_numpy(bag.twins.features - bag.features[bag.twins.rows]) / self.sd
            moved.addmm_(moves.T, moves)
            count += len(moves)
        variances, directions = (part[..., -DAMPED_DIRECTIONS:] for part in torch.linalg.eigh(moved / count))
        kept = (1 + strength * variances.clamp(min=0)).rsqrt()
        self.damping = directions * (1 - kept).sqrt()

    def damp(self, rows: Tensor) -> Tensor:
        damping = self.damping.to(rows.dtype)
        return rows.addmm(rows @ damping, damping.T, alpha=-1) if damping.numel() else rows

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.sd)

    def scale(self, features: Tensor) -> Tensor:
        return self.damp(self.standardise(features))

    def for_training(self, features: Tensor) -> Tensor:
        return self.damp(self.standardise(features).to(self.dtype))

    @torch.no_grad()
    def fold_into(self, network: Network) -> None:
        """Make a network that was trained on these bags take raw features, at no cost to scoring."""
        network.mean, network.sd = self.mean, self.sd
        for layer in (network.project, network.project_patch):
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(self.damp(layer.weight))
