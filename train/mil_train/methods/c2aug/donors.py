"""C²Aug's donor patches: a bounded sample of each training bag, renewed whenever that bag comes by."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mil_engine.cohort.slides import Slide
from mil_train.config import C2AugConfig
from mil_train.methods.batch import Sample
from mil_train.network.packing import uploaded

Rows = NDArray[np.int64]


class Donors(nn.Module):
    """The patches lie on the training device. Which to take is worked out on the host, which so never waits for it."""

    rows: Tensor

    def __init__(self, slides: Sequence[Slide], features: int, config: C2AugConfig) -> None:
        super().__init__()
        self.config, self.room = config, max(4, config.reservoir // len(slides))
        self.index = {slide.slide_id: index for index, slide in enumerate(slides)}
        self._labels = np.array([slide.label for slide in slides])
        self._patients = np.unique([slide.patient for slide in slides], return_inverse=True)[1]
        self.register_buffer("rows", torch.zeros(len(slides) * self.room, features))
        self.sizes = np.zeros(len(slides), np.int64)
        """The rows that each bag has in a step."""

    def get_extra_state(self) -> list[int]:
        return list(self.sizes.tolist())

    def set_extra_state(self, state: list[int]) -> None:
        self.sizes = np.array(state)

    def renew(self, sample: Sample, rng: np.random.Generator) -> None:
        bag, x, counts = self.index[sample.slide.slide_id], sample.x, sample.counts
        if self.sizes[bag] and len(x) <= self.room and counts.max() == 1:
            return  # all of it is here
        # By their counts, or a sampled bag's top-scoring patches would be too common among the donors.
        chosen = (rng.exponential(size=len(x)) / counts).argsort()[: self.room]
        self.rows[bag * self.room : bag * self.room + len(chosen)] = x.index_select(0, uploaded(chosen, x.device))
        self.sizes[bag] = len(x)

    def choose(self, slide: Slide, count: int, rng: np.random.Generator) -> Rows:
        """From other patients' bags of the same label. None repeats until its own bag's sample is used up.

        With `distinct_donors`, none repeats until all those bags' samples are.
        """
        config, own = self.config, self.index[slide.slide_id]
        bags = np.flatnonzero((self._labels == self._labels[own]) & (self._patients != self._patients[own]))
        bags = rng.permutation(bags)[: config.donor_bags or None]
        held = np.minimum(self.sizes[bags], self.room)
        if config.donor_counts == "equal":  # "Mean" in Table 5
            turns = (count + np.arange(len(bags))) // len(bags)
        else:  # "Rand": the bags' shares are uniform on the simplex
            turns = rng.multinomial(count, rng.dirichlet(np.ones(len(bags))))
        if config.distinct_donors and (turns > held).any():
            laps, rest = divmod(count, int(held.sum()))
            turns = np.minimum(turns, held) * (not laps)
            turns += laps * held + rng.multivariate_hypergeometric(held - turns, rest - turns.sum())
        start = (rng.random(len(bags)) * held).astype(np.int64) - turns.cumsum()
        bag = np.repeat(np.arange(len(bags)), turns)
        rows: Rows = rng.permutation(bags[bag] * self.room + (np.arange(count) + start[bag]) % held[bag])
        return rows

    def take(self, rows: Rows) -> Tensor:
        return self.rows.index_select(0, uploaded(rows, self.rows.device))
