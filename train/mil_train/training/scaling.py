"""The features as training sees them: standardised, and damped along the directions that stain and focus move them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_engine.model.summary import FeatureSummary
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.network.model import Network

DAMPED_DIRECTIONS = 256
FADING_GAIN = 30  # what all patches lose alike does not average out over a slide, as the rest does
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
        self.mean, self.sd = torch.tensor(summary.mean).to(device), torch.tensor(summary.sd).to(device)
        self.damping, self._strength = torch.zeros(store.width, 0, device=device), config.model.damping
        self._twinned = [slide for slide in slides if self._strength and store.moments[slide.source].shifts]
        if self._twinned:
            moved, total, count = torch.zeros(store.width, store.width), torch.zeros(store.width), 0
            for _, moves in self._twins():
                moved.addmm_(moves.T, moves)
                total, count = total + moves.sum(0), count + len(moves)
            self._moved, self._usual_move = moved / count, total / count
            self._damp_along(self._moved)

    def _twins(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each slide, the raw patches that have twins, and the standardised moves to those."""
        for _, bag in self.store.bags(self._twinned):
            assert bag.twins
            patches = torch.from_numpy(bag.features[bag.twins.rows])
            yield patches, (torch.from_numpy(bag.twins.features) - patches) / self.sd.cpu()

    def _damp_along(self, moved: Tensor) -> None:
        variances, directions = (part[..., -DAMPED_DIRECTIONS:] for part in torch.linalg.eigh(moved))
        kept = (1 + self._strength * variances.clamp(min=0)).rsqrt()
        self.damping = (directions * (1 - kept).sqrt()).to(self.device)

    @property
    def has_twins(self) -> bool:
        return bool(self._twinned)

    def damp_fading(self, weights: Tensor) -> None:
        """Blur moves a patch the farther, the higher it scores, so that a lesion fades. Damp that move much harder.

        `weights` [classes, D] give a first score for each class from raw features.
        """
        contrasts = (weights - weights.mean(0)).cpu()
        scores, products = [], torch.zeros(len(weights), self.store.width)
        for patches, moves in self._twins():
            scores.append((patches - self.mean.cpu()) @ contrasts.T)
            products.addmm_(scores[-1].T, moves - self._usual_move)
        spreads = torch.cat(scores).std(0, correction=0).clamp(min=1e-9) * len(weights) ** 0.5
        fading = torch.cat([products / sum(map(len, scores)) / spreads[:, None], self._usual_move[None]])
        self._damp_along(self._moved + FADING_GAIN * fading.T @ fading)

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
