"""Keeping a lesion from fading on another scanner.

Blur lowers a patch's score the more, the higher that is. Damping evens out the moves that differ from patch to patch,
but this one is the same all over a lesion, so it moves the slide's answer. The twins show it, and it is taken out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_train.network.model import Network
from mil_train.training.scaling import ScaledBags

MOST_TWINS = 16_384
RIDGE = 0.3  # of the standardised features' variance: few twins do not show every direction in which patches vary
LEAST_KEPT = 0.9  # of the differences between patch scores, where a lesion shows only in what fades
LEAST_SD = 1e-6


def _twins(bags: ScaledBags, slides: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    """Raw patches [M, D], and the standardised moves to their twins."""
    each, patches, twins = max(1, MOST_TWINS // len(slides)), [], []
    for _, bag in bags.store.bags(slides):
        assert bag.twins
        some = slice(None, None, -(-len(bag.twins.rows) // each))
        patches.append(torch.from_numpy(bag.features[bag.twins.rows[some]]))
        twins.append(torch.from_numpy(bag.twins.features[some]))
    return torch.cat(patches), (torch.cat(twins) - torch.cat(patches)) / bags.sd.cpu()


class Fading:
    def __init__(self, bags: ScaledBags, twinned: Sequence[Slide]) -> None:
        self._patches, self._moves = _twins(bags, twinned)
        standard = self._patches / bags.sd.cpu()
        self._precision = torch.linalg.inv(standard.T.cov(correction=0) + RIDGE * torch.eye(bags.store.width))
        self._noise = (self._precision * (self._moves.T @ self._moves)).sum() / len(self._moves) ** 2

    def _logits(self, network: Network) -> Tensor:
        return network.patch_logits(network.on_raw(self._patches.to(network.mean.device))).cpu()

    @torch.no_grad()
    def take_out_of(self, network: Network) -> None:
        """Make its projections blind to the mean move, and to the move that grows with its patch scores.

        Of all the ways to do so, this changes the projected patches least. Moves that may be chance are taken out less.
        """
        logits = self._logits(network)
        scores = torch.cat([logits, logits.sigmoid().sqrt()], 1)
        scores = (scores - scores.mean(0)) / scores.std(0, correction=0).clamp(min=LEAST_SD)
        moves = self._moves.T @ torch.cat([scores, torch.ones(len(scores), 1)], 1) / len(scores)  # [D, 2 K + 1]
        readers = self._precision @ moves
        overlap = moves.T @ readers + self._noise.clamp(min=LEAST_SD) * torch.eye(moves.shape[1])
        removed = (moves @ torch.linalg.solve(overlap, readers.T)).to(network.mean.device)
        layers = [each for each in (network.project, network.project_patch) if isinstance(each, nn.Linear)]
        changes = [layer.weight @ removed for layer in layers]
        for layer, change in zip(layers, changes, strict=True):
            layer.weight -= change
        contrasts = logits - logits.mean(0)
        lost = float(
            (contrasts * (logits - self._logits(network))).sum() / contrasts.square().sum().clamp(min=LEAST_SD)
        )
        if lost > 1 - LEAST_KEPT:
            for layer, change in zip(layers, changes, strict=True):
                layer.weight += (1 - (1 - LEAST_KEPT) / lost) * change
