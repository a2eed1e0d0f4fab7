"""The one training loop: a few bags a step, in rounds, each of which can be resumed."""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Mask
from mil_engine.core.errors import ModelError
from mil_engine.core.storage import digest
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.cohort.splits import Division
from mil_train.config import Config
from mil_train.methods import build_method
from mil_train.methods.base import Average
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SharePrior
from mil_train.network.checkpoint import save_tensors
from mil_train.network.model import Network
from mil_train.training.samples import Samples, has_large_steps
from mil_train.training.scaling import ScaledBags
from mil_train.training.workers import Report

ROUNDS = 20
FEWEST_STEPS = 500  # below which a step takes fewer bags
SETTLED_ROUND = 9
PREVALENCE_DECAY = 0.99  # of the one that is kept, which sets how warm a heatmap is
PATCH_BRANCH = ("patch.", "project_patch.", "prevalence")
SAVE_EVERY_S = 15
VANISHING = 1e-12


@dataclass
class History:
    """A value for each round."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    kept_round: int = 0


def _draw(slides: Sequence[Slide], count: int, rng: np.random.Generator) -> list[Slide]:
    """`count` slides in random order, each class equally often, and within a class each slide."""
    labels = sorted({slide.label for slide in slides}, key=str)
    drawn: list[Slide] = []
    for label in labels:
        those = [slide for slide in slides if slide.label == label]
        drawn += [those[index] for index in np.resize(rng.permutation(len(those)), -(-count // len(labels)))]
    return [drawn[index] for index in rng.permutation(len(drawn))[:count]]


def _batches(samples: Iterable[Sample], bags: int) -> Iterator[Batch]:
    samples = iter(samples)
    while some := list(islice(samples, bags)):
        yield Batch(some)


class Trainer:
    """Trains one network. Its weights depend on the config, `name`, and the division's bags and outlines alone."""

    def __init__(
        self,
        bags: ScaledBags,
        division: Division,
        task: Task,
        share: SharePrior,
        config: Config,
        name: str,
        outlines: Mapping[Source, Mask],
    ) -> None:
        self.division, self.settings = division, config.training
        self.seed = int(digest(config.seed, name)[:15], 16)
        torch.manual_seed(self.seed)
        self.network = Network(bags.store.width, task, config.backbone, config.model)
        self.samples = Samples(bags, division, outlines, config, self.seed)
        self.method = build_method(self.network, config, division, share, self.samples.read).to(bags.device)
        self.average, self.kept = (copy.deepcopy(self.network).eval().requires_grad_(False) for _ in range(2))
        self._teachers, self._averaging = self.method.averages(), Average(self.average, self.network)
        trained = [parameter for parameter in self.method.parameters() if parameter.requires_grad]
        rate, decay = self.settings.learning_rate, self.settings.weight_decay * (100 / len(division.labelled)) ** 0.5
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1]},
        ]
        self.optimiser = (
            torch.optim.Adam(groups, rate, fused=True)
            if self.settings.optimiser == "adam"
            else torch.optim.SGD(groups, rate, momentum=0.9)
        )
        draws = max(self.settings.min_steps, self.settings.epochs * len(division.labelled))
        alone = not self.network.bag.packs or has_large_steps(bags, division.labelled, config)
        self.step_bags = 1 if alone else max(1, min(self.settings.bags_per_step, draws // FEWEST_STEPS))
        self.round_steps = -(-draws // (ROUNDS * self.step_bags))
        self.history = History()

    def step(self, labelled: Batch, unlabelled: Iterator[Batch], number: int) -> Tensor:
        settings, progress = self.settings, number / (ROUNDS * self.round_steps)
        for group in self.optimiser.param_groups:
            group["lr"] = settings.learning_rate * self.step_bags * (1 + math.cos(math.pi * progress)) / 2
        loss = self.method.labelled_loss(labelled, progress)
        if self.division.unlabelled and (weight := self.method.unlabelled_weight(progress)):
            loss = loss + weight * self.method.unlabelled_loss(next(unlabelled))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        young = number / (number + 9)  # an average of few steps should not cling to the random start
        for teacher in self._teachers:
            teacher.update(min(settings.teacher_decay**self.step_bags, young))
        self._averaging.update(min(settings.averaging**self.step_bags, young))
        self.average.prevalence.lerp_(self.network.prevalence, 1 - min(PREVALENCE_DECAY**self.step_bags, young))
        return loss.detach()

    @torch.no_grad()
    def _zero_vanishing(self) -> None:
        """Decay takes unused weights down to subnormal numbers, on which a CPU is many times slower."""
        moments = [
            value
            for state in self.optimiser.state.values()
            for name, value in state.items()
            if name in ("exp_avg", "momentum_buffer")
        ]
        for tensor in (*self.method.parameters(), *self.average.parameters(), *moments):
            tensor.masked_fill_(tensor.abs() < VANISHING, 0)

    def _round(self, index: int) -> None:
        torch.manual_seed(self.seed + 1 + index)
        rng = np.random.default_rng([self.seed, index])
        self.samples.begin_round(index, self.method.teacher)
        labelled, unlabelled = (
            _batches(self.samples.read(_draw(slides, self.round_steps * self.step_bags, rng)), self.step_bags)
            for slides in (self.division.labelled, self.division.unlabelled)
        )
        first = index * self.round_steps
        losses = [self.step(batch, unlabelled, number) for number, batch in enumerate(labelled, first)]
        self._zero_vanishing()
        history = self.history
        history.training_loss.append(torch.stack(losses).mean().item())
        if not math.isfinite(history.training_loss[-1]):
            raise ModelError("the training loss is not finite; lower training.learning_rate in --config")
        if validation := self.division.validation:
            labels = torch.tensor([slide.label for slide in validation])
            balance = 1 / labels.bincount(minlength=len(self.network.task.classes)).clamp(min=1)
            batches = _batches(self.samples.read(validation), self.step_bags)
            logits = torch.cat([self.average.class_logits(self.average(each.x, each.packing)) for each in batches])
            history.validation_loss.append(cross_entropy(logits.cpu(), labels, balance).item())
        self._keep(index)

    def _keep(self, index: int) -> None:
        """Keep the best round. The patch branch's pseudo-labels need time, so no early round is kept for its part."""
        history, model = self.history, self.network.config
        first = SETTLED_ROUND if model.patch_vote or model.encoder != "separate" else 0
        rivals = history.validation_loss[first:] if self.division.stops_early else []
        weights = self.average.state_dict()
        if not rivals or rivals[-1] <= min(rivals):
            history.kept_round = index
        elif first:
            return
        else:
            weights = {name: value for name, value in weights.items() if name.startswith(PATCH_BRANCH)}
        self.kept.load_state_dict(weights, strict=False)

    def _finished(self) -> bool:
        done = len(self.history.training_loss)
        return done == ROUNDS or (done > SETTLED_ROUND and done - self.history.kept_round > self.settings.patience)

    def train(self, state_file: Path | None, progress: Report) -> Network:
        """Train to the end, going on from `state_file` if it exists, and saving there now and then."""
        parts: dict[str, torch.nn.Module | torch.optim.Optimizer | Samples]
        parts = {"kept": self.kept, "average": self.average, "method": self.method, "optimiser": self.optimiser}
        parts["samples"] = self.samples
        if state_file and state_file.exists():
            state = torch.load(state_file, map_location="cpu", weights_only=True)
            self.history = History(**state.pop("history"))
            for name, stored in state.items():
                parts[name].load_state_dict(stored)
        else:
            self.method.prepare(self.samples.read(self.division.labelled))
        saved = time.monotonic()
        while not self._finished():
            self._round(len(self.history.training_loss))
            progress(len(self.history.training_loss) / ROUNDS)
            if state_file and (self._finished() or time.monotonic() - saved > SAVE_EVERY_S):
                state = {name: parts[name].state_dict() for name in (["kept"] if self._finished() else parts)}
                save_tensors(state_file, state | {"history": asdict(self.history)})
                saved = time.monotonic()
        progress(1)
        return self.kept
