"""C²Aug's donor patches: a bounded sample of each training bag, renewed whenever that bag comes by."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_train.config import C2AugConfig


class Donors(nn.Module):
    rows: Tensor
    sizes: Tensor

    def __init__(self, slides: Sequence[Slide], features: int, config: C2AugConfig) -> None:
        super().__init__()
        self.config = config
        self.index = {slide.slide_id: index for index, slide in enumerate(slides)}
        self._labels = torch.tensor([slide.label for slide in slides])
        patients = {slide.patient: index for index, slide in enumerate(slides)}
        self._patients = torch.tensor([patients[slide.patient] for slide in slides])
        self.register_buffer("rows", torch.zeros(len(slides), max(4, config.reservoir // len(slides)), features))
        self.register_buffer("sizes", torch.zeros(len(slides), dtype=torch.long))

    def renew(self, slide: Slide, x: Tensor) -> None:
        bag = self.index[slide.slide_id]
        chosen = torch.randperm(len(x), device=x.device)[: self.rows.shape[1]]
        self.rows[bag, : len(chosen)] = x[chosen]
        self.sizes[bag] = len(x)

    def draw(self, slide: Slide, count: int) -> Tensor:
        """[count, D] from other patients' bags of the same label. None repeats until its bag's sample is used up."""
        own = self.index[slide.slide_id]
        bags = ((self._labels == self._labels[own]) & (self._patients != self._patients[own])).nonzero()[:, 0]
        bags = bags[torch.randperm(len(bags))[: self.config.donor_bags or None]]
        if self.config.donor_counts == "equal":  # "Mean" in Table 5
            turn = torch.arange(count) % len(bags)
        else:  # "Rand": the bags' shares are uniform on the simplex
            turn = torch.multinomial(torch.empty(len(bags)).exponential_(), count, replacement=True)
        turn = turn.sort().values
        rank = torch.arange(count) - torch.searchsorted(turn, turn)
        held = self.sizes.cpu()[bags].clamp(max=self.rows.shape[1])
        row = (rank + (torch.rand(len(bags)) * held).long()[turn]) % held[turn]
        flat = (bags[turn] * self.rows.shape[1] + row)[torch.randperm(count)]
        return self.rows.flatten(0, 1).index_select(0, flat.to(self.rows.device))
