"""Cross-bag augmentation: section 3.2 of the C²Aug paper. It acts on features [N, D], in training only."""

import torch
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_train.config import C2AugConfig
from mil_train.methods.c2aug.donors import Donors

KEY_WIDTH = 32
MASKED = -9999.0


def visible_views(scores: Tensor, mask: str) -> Tensor:
    """Which of the m views each patch attends to, [n, m]. One always stays, or the softmax would average them all."""
    n, m = scores.shape
    if mask == "none":
        return torch.ones_like(scores, dtype=torch.bool)
    draw = torch.rand_like(scores)
    if mask == "element":  # eq. 3, p = 1/2
        return (draw < 0.5) | (draw == draw.amin(1, keepdim=True))
    rank = (scores if mask == "top_k" else draw).argsort(1).argsort(1)  # top-k masks the highest scores
    return rank < torch.randint(1, m + 1, (n, 1), device=scores.device)  # eq. 4


class CrossBag(nn.Module):
    def __init__(self, donors: Donors, features: int, config: C2AugConfig, has_negative: bool) -> None:
        super().__init__()
        self.donors, self.config, self.has_negative = donors, config, has_negative
        self.query, self.key = nn.Linear(features, KEY_WIDTH, bias=False), nn.Linear(features, KEY_WIDTH, bias=False)
        self.fold_query = nn.Parameter(torch.zeros(features))

    def fuse(self, x: Tensor, views: Tensor) -> Tensor:
        """Multi-view fusion (eq. 2) of patches [n, D] with views [n, m, D]; the values are the views themselves."""
        # q·(Kv) as (Kᵀq)·v, which projects n vectors instead of n m.
        scores = (views @ (self.query(x) @ self.key.weight)[:, :, None])[:, :, 0] / KEY_WIDTH**0.5
        weights = torch.where(visible_views(scores.detach(), self.config.mask), scores, MASKED).softmax(1)
        fused = (weights[:, None] @ views)[:, 0]
        if self.config.fusion == "add":
            return x + fused
        return x.lerp(fused, self.config.max_blend * torch.rand(()).item())

    def compress(self, x: Tensor, ratio: int) -> Tensor:
        """Instance compression: shuffled folds of `ratio` patches, each pooled by one learned query."""
        order = torch.randperm(len(x), device=x.device)
        order = order[torch.arange(len(x) + -len(x) % ratio, device=x.device) % len(x)]
        folds = x.index_select(0, order).view(-1, ratio, x.shape[1])
        weights = (folds @ self.fold_query / x.shape[1] ** 0.5).softmax(1)
        pooled: Tensor = weights[:, None] @ folds
        return pooled[:, 0]

    def _input(self, slide: Slide, x: Tensor, keep: bool) -> Tensor:
        """Table 4's "No Keep" swaps a negative bag for donors."""
        return x if keep or not self.has_negative or slide.label else self.donors.draw(slide, len(x))

    def forward(self, slide: Slide, x: Tensor) -> Tensor:
        """One pseudo-bag: perhaps fused, then expanded, compressed or left at its size."""
        config, n = self.config, len(x)
        if torch.rand(()) < config.fusion_probability:
            x = self._input(slide, x, config.fusion_keeps_input)
            chosen = torch.randperm(n, device=x.device)[: config.max_fused]
            views = self.donors.draw(slide, len(chosen) * config.views).view(len(chosen), config.views, -1)
            x = x.index_copy(0, chosen, self.fuse(x[chosen], views))
        resize = int(torch.randint(3, ()))
        if resize == 1 and config.expansion:
            most = n if config.expansion_limit == "own_size" else int(self.donors.sizes.max()) - n
            if extra := int(torch.randint(most + 1, ())):
                return torch.cat([self._input(slide, x, config.expansion_keeps_input), self.donors.draw(slide, extra)])
        if resize == 2 and config.compression:
            return self.compress(x, int(torch.randint(2, config.max_ratio + 1, ())))
        return x
