"""A PyTorch encoder on the CPU, plugged into the engine's pipeline."""

from collections.abc import Iterable, Iterator

import torch

from mil_engine.backends.base import HostEncoder
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.machine import cores
from mil_engine.core.threads import ordered_map
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.network import PatchEncoder


class TorchCpuEncoder(HostEncoder):
    """One single-threaded call per core, which beats one call on all cores."""

    def __init__(self, network: PatchEncoder, recipe: Recipe) -> None:
        self._network = network.to(memory_format=torch.channels_last)
        self.batch_size = max(1, 4 * 224**2 // recipe.patch_px**2)

    def _encode(self, batch: Pixels) -> Floats:
        with torch.inference_mode():
            features: Floats = self._network(torch.from_numpy(batch)).numpy()
        return features

    def run(self, batches: Iterable[Pixels]) -> Iterator[Floats]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from ordered_map(self._encode, batches, cores())
        finally:
            torch.set_num_threads(threads)
