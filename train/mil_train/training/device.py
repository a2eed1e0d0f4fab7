"""Where training runs."""

import logging
from functools import cache

import torch

from mil_engine.core.errors import UsageError, first_line
from mil_engine.core.machine import AskedDevice

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def _fault(gpu: torch.device) -> str | None:
    """A card that is too old or too new for this build of PyTorch is visible, and fails at its first kernel."""
    try:
        probe = torch.ones(8, 8, device=gpu)
        (probe @ probe).sum().item()
    except RuntimeError as error:
        return first_line(error)
    return None


@cache
def training_device(choice: AskedDevice = None) -> torch.device:
    """The GPU of that number; by default the first on which PyTorch works, or else the CPU."""
    if choice == "cpu":
        return CPU
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if choice is not None and choice >= count:
        raise UsageError(f"--device {choice}: PyTorch sees {count} GPU(s); give another number, or --device cpu")
    for index in range(count) if choice is None else [choice]:
        if not (fault := _fault(gpu := torch.device("cuda", index))):
            return gpu
        if choice is not None:
            raise UsageError(f"--device {choice}: PyTorch cannot run on it ({fault}); give --device cpu")
        log.warning("Not training on GPU %d, since PyTorch cannot run on it (%s)", index, fault)
    return CPU
