"""A quick share of benchmarks/corrupt.py."""

import json
import subprocess
import sys

import corrupt


def test_seeded_corruptions_give_no_crash_and_no_false_label(lab):
    command = [sys.executable, corrupt.__file__, "--model", lab.bundle, "--features", lab.features(1), "--cases", "30"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert found["faults"] == []
    assert found["outcomes"]["refused"] >= 15
