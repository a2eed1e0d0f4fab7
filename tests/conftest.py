"""Fixtures: a small drawn cohort taken once through extraction, training and export."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from helpers import QUICK, cli
from synthetic import write_cohort


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MIL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("MIL_MODEL", None)


def pytest_sessionfinish(session):
    """With the public data at hand, as in CI, nothing may be skipped."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("SLIDEMIL_SHARED") and os.environ.get("CI") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("SLIDEMIL_SHARED"):
        pytest.skip("needs the public data in $SLIDEMIL_SHARED")
    return Path(os.environ["SLIDEMIL_SHARED"]).resolve()


@dataclass
class Lab:
    folder: Path
    lesions: dict

    def slide(self, number):
        return self.folder / "slides" / f"slide_{number:02d}.svs"

    def features(self, number):
        return self.folder / "run" / "features" / f"slide_{number:02d}.h5"

    @property
    def checkpoint(self):
        return self.folder / "run" / "model.pt"

    @property
    def bundle(self):
        return self.folder / "model.mil"


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Slides 0 to 11 train and 12 to 17 test; the odd ones have a lesion."""
    folder = tmp_path_factory.mktemp("lab")
    lab = Lab(folder, write_cohort(folder, train=12, test=6, width=1024, height=768))
    (folder / "quick.toml").write_text(QUICK.replace("min_steps = 100", "min_steps = 400").replace("members = 1\n", ""))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mil_engine.validation.calibrate.MIN_SLIDES", 6)
        cli(
            *("mil-train", "croco", "--slides", folder / "slides", "--labels", folder / "labels.csv"),
            *("--annotations", folder / "annotations", "--out", folder / "run", "--config", folder / "quick.toml"),
            *("--encoder", "resnet18", "--patch-um", 64, "--patch-px", 64),
        )
    cli("mil-export", lab.checkpoint, "--out", lab.bundle, "--trt", "--no-int8")
    return lab


@pytest.fixture(scope="session")
def scorer(lab):
    from mil_engine import Runtime, Scorer

    with Scorer(lab.bundle, Runtime(precision="fp32")) as loaded:
        yield loaded
