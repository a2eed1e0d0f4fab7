"""The robust recipe: the same tissue from another scanner gives the same pixels, and the same answer."""

import shutil

import h5py
import numpy as np
import pytest
from PIL import Image, ImageFilter

from helpers import cli, damage_tile, pixels_of, recipe, section_of
from mil_engine.core.errors import InputError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.scoring.pipeline import open_section
from synthetic import GLASS, draw_tissue, write_svs


def evened(path):
    return open_section(path, recipe(stain="levels-1", tissue_rule="stain-2"), SlideOptions(), Seconds())


def restained(pixels, density, glass=GLASS):
    return np.rint(np.array(glass) * (pixels / np.array(GLASS)) ** np.array(density)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("density", "glass"), [(0.4, GLASS), (1.5, GLASS), ((0.6, 1.1, 0.8), (225, 232, 228))])
def test_the_stain_rule_undoes_depth_and_tint(tmp_path, density, glass):
    tissue = draw_tissue(0, 1024, 768)
    first, second = (
        evened(write_svs(tmp_path / f"{name}.svs", pixels, compression=None)).patches
        for name, pixels in (("a", tissue), ("b", restained(tissue, density, glass)))
    )
    second.corners = first.corners
    assert np.abs(pixels_of(first).astype(int) - pixels_of(second)).mean() < 2.5


def test_fat_does_not_pass_for_a_pale_stain(tmp_path):
    dense = draw_tissue(0, 2048, 1536)[384:1152, 512:1536]
    fatty = dense.copy()
    fatty[:, 256:] = restained(dense[:, 256:], 0.3)
    fatty[:, 256:][np.arange(768) % 13 >= 2] = GLASS
    dense[:64] = fatty[:64] = GLASS
    first, second = (evened(write_svs(tmp_path / f"{n}.svs", pixels)) for n, pixels in enumerate((dense, fatty)))
    assert len(second.patches) > 0.8 * len(first.patches)
    assert second.stain.depth == pytest.approx(first.stain.depth, rel=0.1)


def test_pink_glass_is_tissue_only_to_the_plain_recipe(tmp_path):
    tissue = draw_tissue(0, 1024, 768)
    clean = len(section_of(write_svs(tmp_path / "a.svs", tissue)).patches)
    pink = write_svs(tmp_path / "b.svs", restained(tissue, 1, (238, 228, 236)))
    assert len(section_of(pink).patches) == 16 * 12
    assert len(evened(pink).patches) == pytest.approx(clean, abs=3)


@pytest.mark.parametrize("number", [12, 13])
@pytest.mark.parametrize("change", ["pale", "dark", "doubled", "blurred"])
def test_another_scanner_gives_the_same_answer(lab, scorer, tmp_path, number, change):
    image = Image.fromarray(draw_tissue(number, 1024, 768, lab.lesions.get(f"slide_{number}")))
    pixels = {
        "pale": lambda: restained(np.asarray(image), 0.4),
        "dark": lambda: restained(np.asarray(image), 1.5),
        "doubled": lambda: np.asarray(image.resize((2048, 1536), Image.Resampling.LANCZOS)),
        "blurred": lambda: np.asarray(image.filter(ImageFilter.GaussianBlur(0.6))),
    }[change]()
    before, after = map(
        scorer.score, (lab.slide(number), write_svs(tmp_path / "a.svs", pixels, 1024 / pixels.shape[1]))
    )
    assert after.label == before.label == ("normal", "tumor")[number % 2]
    assert after.probabilities == pytest.approx(before.probabilities, abs=0.08)


def test_damage_travels_with_the_features(lab, scorer, tmp_path):
    damage_tile(shutil.copy(lab.slide(12), tmp_path / "a.svs"), 1, 1)
    cli("mil-train", "extract", tmp_path / "a.svs", "--encoder", lab.bundle, "--out", tmp_path, "--max-damaged", 0.3)
    assert "16 damaged patches were left out" in scorer.score(tmp_path / "a.h5").quality.reasons


def test_twins_travel_with_the_features_under_their_checksum(lab, tmp_path):
    bag = read_features(source_of(lab.features(1)))
    distances = np.linalg.norm(bag.twins.features[:, None] - bag.features, axis=2)
    assert distances.min() > 0
    assert np.mean(distances.argmin(1) == bag.twins.rows) > 0.5
    with h5py.File(shutil.copy(lab.features(1), tmp_path / "a.h5"), "r+") as file:
        file["twins/features"][0, 0] += 1
    with pytest.raises(InputError, match="checksum"):
        read_features(source_of(tmp_path / "a.h5"))
