"""The kernel's source and the scheduler, on a device of host memory."""

import threading

import numpy as np
import pytest

from helpers import damage_tile, pixels_of, recipe, section_of
from host_gpu import HostDecoder, HostDevice, Pixelwise, Queued, run_cuda_on_host
from mil_engine import Runtime, Scorer
from mil_engine.backends.gpu import decoder_check, feed, nvjpeg
from mil_engine.backends.gpu.encoder import GpuEncoder, batch_for
from mil_engine.backends.gpu.nvrtc import compile_kernels
from mil_engine.backends.gpu.tally import GpuTally
from mil_engine.core.errors import OutOfDeviceMemoryError
from mil_engine.core.threads import never_stop
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions, open_slide
from mil_engine.patching.patches import Patches, patches_of
from mil_engine.patching.texture import tally_blocks, texture_px
from mil_engine.scoring.pipeline import open_section
from synthetic import draw_tissue, write_svs

NETWORK, FEED, GATHER = 1, 2, 4  # the streams, in the order in which they are made


@pytest.fixture
def slide(tmp_path, monkeypatch):
    monkeypatch.setattr(
        decoder_check, "BATCH_BYTES", 3 * 48 * 48 * 3
    )  # so that buffers and slots are reused many times
    return write_svs(tmp_path / "a.svs", draw_tissue(0, 1024, 768), tile=48)


def encoder_for(device, size, batch=8, per_row=0, decoder=None, route="cpu"):
    with device.current():
        network = Queued(device, Pixelwise(device, per_row))
        encoder = GpuEncoder(device, network, size, size * size * 3, decoder, route)
    encoder.batch_size = batch
    return encoder


def agrees(encoder, patches):
    return np.array_equal(np.asarray(encoder.encode(patches)), pixels_of(patches).reshape(len(patches), -1))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_kernels_compile(capability):
    assert compile_kernels(capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("side", "size"), [(256, 224), (257, 224), (263, 224), (512, 224), (180, 224), (96, 96), (483, 256)]
)
def test_kernel_gives_pillows_bytes(tmp_path, side, size, resample):
    noise = np.random.default_rng(0).integers(0, 256, (1100, 1100, 3), np.uint8)
    opened = open_slide(write_svs(tmp_path / "a.svs", noise, tile=240, compression=None))
    corners = np.array([(0, 0), (1, 0), (1, 1)]) * side
    assert agrees(
        encoder_for(HostDevice(), size, 2), Patches(opened.tiles(opened.levels[0], side), corners, side, size, resample)
    )


def test_tiles_that_were_not_scanned_or_lie_beyond_the_edge_are_glass(slide):
    opened = open_slide(slide)
    tiles = opened.tiles(opened.levels[0], 48)
    tiles.byte_counts[7, 10] = 0
    for corner in ((480, 336), (1056, 0)):
        patches = Patches(tiles, np.array([(432, 336), corner]), 48, 48, "bilinear")
        assert agrees(encoder_for(HostDevice(), 48), patches)
        assert (pixels_of(patches) == 255).all(axis=(1, 2, 3)).tolist() == [False, True]


def test_kernel_applies_each_slides_own_curves(slide):
    encoder, patches = encoder_for(HostDevice(), 32), section_of(slide, 40, 32).patches
    plain = pixels_of(patches)
    patches.curves = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint8)
    assert np.array_equal(pixels_of(patches), patches.curves[np.arange(3), plain])
    assert agrees(encoder, patches)
    patches.curves = None
    assert agrees(encoder, patches)


@pytest.mark.parametrize("eager", [(), (FEED,), (GATHER,), (FEED, GATHER), (NETWORK, FEED, GATHER)], ids=str)
@pytest.mark.parametrize("batch", [1, 7, 256])
def test_any_timing_gives_the_same_patches(slide, eager, batch):
    device = HostDevice(eager=eager)
    encoder = encoder_for(device, 32, batch)
    for patch_um in (40, 100, 32):
        assert agrees(encoder, section_of(slide, patch_um, 32).patches)
    encoder.close()
    assert not device.blocks


def test_tiles_go_up_once_into_a_ring_and_a_second_slide_allocates_nothing(slide):
    device, patches = HostDevice(), section_of(slide, 40, 32).patches
    encoder = encoder_for(device, 32)
    encoder.encode(patches)
    all_tiles, blocks = len(patches.plan.tiles) * 48 * 48 * 3, set(device.blocks)
    assert all_tiles <= device.uploaded < 1.02 * all_tiles
    assert encoder.feed.ring.size < all_tiles / 3
    encoder.encode(patches)
    assert set(device.blocks) == blocks


def test_the_host_device_notices_a_buffer_reused_before_its_event(slide, monkeypatch):
    device = HostDevice()
    monkeypatch.setattr(device, "await_event", lambda event: None)
    with pytest.raises(AssertionError, match="reused before its event"):
        encoder_for(device, 32).encode(section_of(slide, 40, 32).patches)


def test_the_host_device_notices_a_missing_wait_between_streams(slide, monkeypatch):
    device = HostDevice(eager=(FEED,))
    monkeypatch.setattr(device, "wait", lambda stream, event: None)
    assert not agrees(encoder_for(device, 32), section_of(slide, 40, 32).patches)


def test_batch_follows_free_memory_and_shrinks_when_it_runs_out(slide, caplog):
    assert [batch_for(int(gigabytes * 1e9), 224) for gigabytes in (0.01, 2, 7.5, 80)] == [1, 32, 128, 256]
    patches = section_of(slide, 100, 32).patches
    encoder = encoder_for(HostDevice(20 << 20), 32, batch=64, per_row=1 << 20)
    assert agrees(encoder, patches)
    assert encoder.batch_size == 16
    with pytest.raises(OutOfDeviceMemoryError, match="out of memory"):
        encoder_for(HostDevice(20 << 20), 32, per_row=1 << 30).encode(patches)


@pytest.mark.parametrize(("route", "low", "high"), [("gpu", 1, 1.1), ("both", 0.4, 0.6)])
def test_gpu_decoding_takes_its_share(slide, route, low, high):
    decoder, patches = HostDecoder(), section_of(slide, 40, 32).patches
    assert agrees(encoder_for(HostDevice(), 32, decoder=decoder, route=route), patches)
    assert low <= decoder.decoded / len(patches.plan.tiles) <= high
    (proof, *later), main = decoder.calls, threading.get_ident()
    assert {count for count, _ in later} == {proof[0]}
    assert main not in {thread for _, thread in later}


def test_a_decoder_with_wrong_colours_is_not_used(slide):
    decoder = HostDecoder(swap=True)
    assert agrees(encoder_for(HostDevice(), 32, decoder=decoder, route="gpu"), section_of(slide, 40, 32).patches)
    assert decoder.decoded <= feed.CHECKED_TILES


@pytest.mark.parametrize("route", ["cpu", "gpu"])
def test_damage_is_noted_on_either_route(slide, route):
    damage_tile(slide, 10, 7)
    patches = section_of(slide, 100, 32, max_damaged=0.1).patches
    encoder_for(HostDevice(), 32, decoder=HostDecoder() if route == "gpu" else None, route=route).encode(patches)
    assert list(patches.damage) == [(10, 7)]


def test_gpu_decoding_is_off_until_approved_and_never_if_it_hides_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("MIL_CACHE", str(tmp_path))
    device = HostDevice()
    with device.current():
        monkeypatch.setattr(nvjpeg, "NvJpeg", lambda device: HostDecoder())
        assert decoder_check.start_decoder(device, "auto")[1] == "cpu"
        assert decoder_check.start_decoder(device, "gpu")[1] == "gpu"
        decoder_check.approve(device, "both")
        assert decoder_check.start_decoder(device, "auto")[1] == "both"
        monkeypatch.setattr(nvjpeg, "NvJpeg", lambda device: HostDecoder(lenient_above=0))
        assert decoder_check.start_decoder(device, "gpu") == (None, "cpu")


@pytest.mark.parametrize(
    ("faults", "found"),
    [({"lenient_above": 50}, "damaged tile among 64"), ({"broken": True}, "refuses sound"), ({}, "")],
)
def test_a_decoder_must_report_damage_in_a_large_batch_too_and_decode_what_is_sound(faults, found):
    device = HostDevice()
    with device.current():
        fault = decoder_check.damage_fault(device, HostDecoder(**faults), device.stream())
    assert found in fault
    assert bool(found) == bool(fault)


@pytest.fixture
def device(monkeypatch):
    return run_cuda_on_host(monkeypatch)


def test_the_whole_gpu_backend_with_io_binding_equals_the_cpus(lab, scorer, device):
    with Scorer(lab.bundle, Runtime("cuda", "fp32")) as gpu:
        for path in (lab.slide(13), lab.features(12)):
            ours, expected = gpu.score(path), scorer.score(path)
            assert (ours.backend, ours.device) == ("cuda", "host")
            assert ours.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
            assert ours.quality.distance == pytest.approx(expected.quality.distance, rel=1e-3)
        pixels, features, _ = gpu.bundle.probes()
        assert np.allclose(np.asarray(gpu.backend.encoder.encode(patches_of(pixels))), features, atol=1e-3)
    assert not device.blocks


@pytest.mark.parametrize("patch_um", [40, 60, 128])
def test_the_gpus_texture_is_the_cpus(tmp_path, patch_um):
    pixels = draw_tissue(0, 1280, 1024)
    pixels[400:520] = 30, 60, 170  # pen, so that some cells are looked at and not kept
    path, px, device = write_svs(tmp_path / "a.svs", pixels, downsamples=(1, 2)), texture_px(patch_um), HostDevice()
    robust = recipe(patch_um, 32, tissue_rule="stain-3", stain="levels-1")
    with device.current():
        tally = GpuTally(device, px)
    plain = open_section(path, robust, SlideOptions(), Seconds())
    assert plain.tissue.marks.any()
    section = open_section(path, robust, SlideOptions(), Seconds(), tally=tally)
    assert np.array_equal(section.cells, plain.cells)
    assert np.array_equal(section.tissue.focus, plain.tissue.focus)
    assert np.array_equal(section.tissue.appearance, plain.tissue.appearance)


def test_a_full_card_leaves_the_texture_to_the_cpu(slide):
    device, patches = HostDevice(), section_of(slide, 40, 32).patches
    with device.current():
        tally = GpuTally(device, 32)
    device.memory = 100
    assert np.array_equal(tally(patches, never_stop), tally_blocks(patches, never_stop))


def test_bags_of_a_tables_rows_are_alike_on_the_gpu_and_the_cpu_and_on_a_full_card(lab, device, scorer):
    rng = np.random.default_rng(0)
    table, rows = rng.random((30, scorer.bundle.recipe.width), np.float32), rng.integers(30, size=500)
    with Scorer(lab.bundle, Runtime("cuda", "fp32")) as gpu:
        run = gpu.backend.heads.holding(table)
        found = [run(rows[:100])]
        device.memory = 100
        found.append(run(rows))
    for outputs, count in zip(found, (100, 500), strict=True):
        for name, expected in vars(scorer.backend.heads.run(table[rows[:count]])).items():
            assert getattr(outputs, name) == pytest.approx(expected, abs=1e-4)
