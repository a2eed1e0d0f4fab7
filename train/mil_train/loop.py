"""The one training loop: a bag a step, in rounds, each of which can be resumed."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mil_engine.errors import ModelError
from mil_engine.storage import digest
from mil_engine.task import FeatureSummary, Task
from mil_train.checkpoint import save_tensors
from mil_train.cohort.slides import Slide
from mil_train.cohort.splits import Division
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.methods import build_method
from mil_train.methods.base import follow
from mil_train.model import Network

ROUNDS = 20
SAVE_EVERY_S = 15


def training_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


@torch.no_grad()
def class_logits(network: Network, store: BagStore, slides: Sequence[Slide]) -> Tensor:
    bags = store.tensors(slides, network.mean.device)
    return torch.cat([network.class_logits(network.on_raw(features)) for _, features in bags]).cpu()


class Trainer:
    """Trains one network. Its weights depend on the config, `name`, and the division's bags, and on nothing else."""

    def __init__(
        self, store: BagStore, division: Division, task: Task, summary: FeatureSummary, config: Config, name: str
    ) -> None:
        self.store, self.division, self.settings = store, division, config.training
        self.seed = int(digest(config.seed, name)[:15], 16)
        torch.manual_seed(self.seed)
        self.network = Network(store.width, task, config.backbone, config.model)
        self.network.mean, self.network.sd = torch.tensor(summary.mean), torch.tensor(summary.sd)
        self.method = build_method(self.network, config, division).to(training_device())
        self.average, self.kept = (copy.deepcopy(self.network).eval().requires_grad_(False) for _ in range(2))
        self.parameters = [parameter for parameter in self.method.parameters() if parameter.requires_grad]
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        self.optimiser = (
            torch.optim.AdamW(self.parameters, rate, weight_decay=decay, fused=True)
            if self.settings.optimiser == "adamw"
            else torch.optim.SGD(self.parameters, rate, momentum=0.9, weight_decay=decay)
        )
        self.round_steps = -(-max(self.settings.min_steps, self.settings.epochs * len(division.labelled)) // ROUNDS)
        self.history = History()

    def _standardised(self, slides: Sequence[Slide], noise: float = 0) -> Iterator[tuple[Slide, Tensor]]:
        for slide, features in self.store.tensors(slides, self.network.mean.device):
            x = self.network.standardise(features)
            yield slide, x.add_(torch.randn_like(x), alpha=noise) if noise else x

    def step(self, slide: Slide, x: Tensor, unlabelled: Iterator[tuple[Slide, Tensor]], number: int) -> Tensor:
        progress = number / (ROUNDS * self.round_steps)
        self.optimiser.param_groups[0]["lr"] = self.settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        loss = self.method.labelled_loss(slide, x)
        if self.division.unlabelled and (weight := self.method.unlabelled_weight(progress)):
            loss = loss + weight * self.method.unlabelled_loss(next(unlabelled)[1])
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.method.after_step()
        follow(self.average, self.network, min(self.settings.averaging, number / (number + 9)))
        return loss.detach()

    def _round(self, index: int) -> None:
        torch.manual_seed(self.seed + 1 + index)
        rng = np.random.default_rng([self.seed, index])
        labelled = self._standardised(_draw(self.division.labelled, self.round_steps, rng), self.settings.feature_noise)
        unlabelled = self._standardised(_draw(self.division.unlabelled, self.round_steps, rng))
        first = index * self.round_steps
        losses = [self.step(slide, x, unlabelled, number) for number, (slide, x) in enumerate(labelled, first)]
        history = self.history
        history.training_loss.append(torch.stack(losses).mean().item())
        if not math.isfinite(history.training_loss[-1]):
            raise ModelError("the training loss is not finite; lower training.learning_rate in --config")
        if validation := self.division.validation:
            labels = torch.tensor([slide.label for slide in validation])
            balance = 1 / labels.bincount(minlength=len(self.network.task.classes)).clamp(min=1)
            loss = cross_entropy(class_logits(self.average, self.store, validation), labels, balance)
            history.validation_loss.append(loss.item())
        if not validation or history.validation_loss[-1] <= min(history.validation_loss):
            history.kept_round = index
            self.kept.load_state_dict(self.average.state_dict())

    def _finished(self) -> bool:
        done = len(self.history.training_loss)
        return done == ROUNDS or done - self.history.kept_round > self.settings.patience

    def train(self, state_file: Path | None, progress: Callable[[int, int], None]) -> Network:
        """Train to the end, going on from `state_file` if it exists, and saving there now and then."""
        parts: dict[str, torch.nn.Module | torch.optim.Optimizer]
        parts = {"kept": self.kept, "average": self.average, "method": self.method, "optimiser": self.optimiser}
        if state_file and state_file.exists():
            state = torch.load(state_file, map_location="cpu", weights_only=True)
            self.history = History(**state.pop("history"))
            for name, stored in state.items():
                parts[name].load_state_dict(stored)
        else:
            self.method.prepare(self._standardised(self.division.labelled))
        saved = time.monotonic()
        while not self._finished():
            self._round(len(self.history.training_loss))
            progress(len(self.history.training_loss), ROUNDS)
            if state_file and (self._finished() or time.monotonic() - saved > SAVE_EVERY_S):
                state = {name: parts[name].state_dict() for name in (["kept"] if self._finished() else parts)}
                save_tensors(state_file, state | {"history": asdict(self.history)})
                saved = time.monotonic()
        return self.kept
