"""Fitting the screener to the encoder's features, and most of all to what the heads read in them."""

import math
import time

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from mil_engine.backends.base import Progress
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.machine import AskedDevice
from mil_engine.patching.stain import GLASS
from mil_export.screener.network import Screener
from mil_train.network.ensemble import Ensemble
from mil_train.training.device import training_device

BATCH, EPOCHS, MOST_STEPS = 64, 40, 12_000
LEARNING_RATE, WEIGHT_DECAY, WARM_UP = 4e-3, 0.05, 0.05
TOP_SHARE, TOP_DRAWS = 0.1, 0.3  # of the patches, by score, and of the draws that go to those
GAIN_SD, MOST_BLUR = 0.04, 0.7


def _as_read(ensemble: Ensemble, features: Tensor) -> tuple[Tensor, Tensor]:
    """The patches' evidence [B, K] and attention logits [B, K or 1], as the members' means."""
    outputs = [member(member.standardise(features)) for member in ensemble.members]
    evidence = torch.stack([out.patch.evidence for out in outputs]).mean(0)
    return evidence, torch.stack([out.bag.evidence for out in outputs]).mean(0)


def _varied(pixels: Tensor) -> Tensor:
    """Turned and mirrored, and as another scanner's pyramid might show them."""
    for axis in (1, 2):
        pixels = pixels.flip(axis) if torch.rand(()) < 0.5 else pixels
    images = (pixels.transpose(1, 2) if torch.rand(()) < 0.5 else pixels).contiguous().float()
    count, side = images.shape[:2]
    blur = MOST_BLUR * (1.3 * torch.rand_like(images[:, :1, :1, :1]) - 0.3) / 3
    for axis in (1, 2):
        before, middle, after = (images.narrow(axis, start, side - 2) for start in range(3))
        middle.addcmul_((before + after).sub_(middle, alpha=2), blur)
    gain = (1 + GAIN_SD * torch.randn(count, 1, 1, 3, device=images.device)).repeat(1, 1, side, 1)
    return images.sub_(GLASS).mul_(gain).add_(GLASS)


@torch.enable_grad()
def fit_screener(
    ensemble: Ensemble, pixels: Pixels, features: Floats, asked: AskedDevice, most_seconds: float, progress: Progress
) -> Screener:
    """On a slow processor the schedule is shortened to fit `most_seconds`."""
    torch.manual_seed(0)
    device = training_device(asked)
    in_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    pictures, targets = torch.from_numpy(pixels).to(device), torch.from_numpy(features).to(device)
    ensemble.to(device)
    screener = Screener(targets.mean(0), targets.std(0).clamp(min=1e-6))
    screener.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    order = torch.randperm(len(targets), device=device)
    reads = [
        torch.cat(each)
        for each in zip(*(_as_read(ensemble, targets[rows]) for rows in order.split(BATCH)), strict=True)
    ]
    reads = [read[order.argsort()] for read in reads]
    top = reads[0].amax(1).topk(math.ceil(TOP_SHARE * len(targets))).indices
    chances = torch.full((len(targets),), (1 - TOP_DRAWS) / len(targets), device=device)
    chances[top] += TOP_DRAWS / len(top)
    steps = min(MOST_STEPS, EPOCHS * len(targets) // BATCH)
    optimiser = torch.optim.AdamW(screener.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    start = time.monotonic()
    for step, rows in enumerate(chances.multinomial(steps * BATCH, replacement=True).split(BATCH)):
        if (done := max(step / steps, (time.monotonic() - start) / most_seconds)) >= 1:
            break
        progress(round(done * steps), steps)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        varied = _varied(pictures[rows])
        with torch.autocast("cpu", enabled=in_bf16):
            estimates = screener(varied)
        loss = ((estimates - targets[rows]) / screener.sd).square().mean()
        for found, read in zip(_as_read(ensemble, estimates), reads, strict=True):
            loss = loss + mse_loss(found, read[rows]) / read.var().clamp(min=1e-4)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    ensemble.cpu()
    return screener.cpu().eval().requires_grad_(False)
