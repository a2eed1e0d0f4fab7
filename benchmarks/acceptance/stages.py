"""The stages before the encoder, and CUDA graphs, each against the CPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from mil_engine.backends.gpu import decoder_check, nvjpeg
from mil_engine.backends.gpu.device import Buffer
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.network import MAX_BATCH
from mil_engine.backends.gpu.tally import GpuTally
from mil_engine.core.errors import MilError
from mil_engine.core.threads import never_stop
from mil_engine.patching.coarse import coarse_patches
from mil_engine.patching.reader import read_batches
from mil_engine.patching.texture import tally_blocks, texture_px

SAMPLE = 256  # patches that the CPU works on too
WORTHWHILE = 1.05


class Copy:
    """In a network's place: its "features" are the batch's own bytes, as many as fit."""

    max_rows = MAX_BATCH

    def __init__(self, device):
        self.device, self.stream = device, device.stream()

    def bind(self, inputs, outputs, lane=0, repeated=False):
        (source,), (target,) = inputs.values(), outputs.values()
        return lambda: self.device.copy(target.address, source.address, target.nbytes, self.stream)

    def release(self):
        pass


def sample_of(patches):
    return replace(patches, corners=patches.corners[max(0, len(patches) - SAMPLE) // 2 :][:SAMPLE])


def check_graphs(report, device):
    with device.current():
        stream, buffers = device.stream(), (Buffer(device), Buffer(device))
        source, target = (each.fill(np.full(4, at + 1, np.float32), stream) for at, each in enumerate(buffers))

        def work():
            device.copy(target.address, source.address, target.nbytes, stream)

        if (replay := device.capture(stream, work)) is work:
            report.add("CUDA graph", "captured", "no, so each kernel is launched by itself", "not used")
        else:
            before = np.asarray(target)
            replay()
            found = before[0], np.asarray(target)[0]
            report.require("CUDA graph", "runs when replayed, and not before", found == (2, 1))
        for buffer in buffers:
            buffer.release()


def check_texture(report, device, section, recipe):
    px = texture_px(recipe.patch_um)
    patches = coarse_patches(section.slide, section.grid, section.cells, px)
    with device.current(), closing(GpuTally(device, px)) as tally:
        found, expected = (each(sample_of(patches), never_stop) for each in (tally, tally_blocks))
        report.require("texture", "equals the CPU's", np.array_equal(found, expected))
        report.time("texture", "all patches", lambda: tally(patches, never_stop))


def check_route(report, device, patches, route):
    """Tiles to the encoder's input. Returns the seconds, which are infinite if the route is wrong."""

    def start(width):
        with device.current():
            decoder = None if route == "cpu" else nvjpeg.NvJpeg(device)
            return closing(GpuEncoder(device, Copy(device), patches.size, width, decoder, route))

    stage, sample = f"decoder {route}", sample_of(patches)
    if route != "cpu":  # the stain's curves would magnify a difference that is allowed
        sample.curves = None
    with start(patches.size**2 * 3 // 4) as encoder:
        found = np.asarray(encoder.encode(sample)).view(np.uint8).ravel()
    error = np.abs(found - np.concatenate(list(read_batches(sample, 8)), dtype=np.int16).ravel()[: len(found)]).max()
    limit = 0 if route == "cpu" else decoder_check.MAX_DIFFERENCE
    report.check(stage, "grey levels from Pillow's patches", error, limit)
    with start(1) as encoder:
        seconds = report.time(stage, "all patches read and resampled", lambda: encoder.encode(patches))
    return seconds if error <= limit else np.inf


def nvjpeg_fault(device, patches):
    size, batch = (patches.tiles.width, patches.tiles.height), decoder_check.batch_of(patches.tiles)
    streams = [patches.tiles.jpeg(*tile) for tile in sample_of(patches).plan.tiles[:batch].tolist()]
    if not all(stream and decoder_check.looks_whole(stream, *size) for stream in streams):
        return "this slide's tiles are not JPEG"
    with device.current(), closing(nvjpeg.NvJpeg(device)) as decoder:
        stream = device.stream()
        colour = decoder_check.colour_fault(device, decoder, streams, batch, size, stream)
        return colour or decoder_check.damage_fault(device, decoder, stream)


def check_decoders(report, device, patches):
    """`--decoder auto` leaves the CPU only for a route that is right, reports damage, and is faster."""
    seconds = {"cpu": check_route(report, device, patches, "cpu") / WORTHWHILE}
    with report.trying("nvJPEG", "not used"):
        if fault := nvjpeg_fault(device, patches):
            raise MilError(fault)
        report.add("nvJPEG", "colours match, and damage is reported", "yes", "pass")
        seconds |= {route: check_route(report, device, patches, route) for route in ("gpu", "both")}
    decoder_check.approve(device, best := min(seconds, key=seconds.get))
    report.add("decoders", "taken by --decoder auto from now on", best)
