"""Draw a small cohort, then train, export and score with the three commands, as a user would."""

import shlex
import subprocess
import sys
from pathlib import Path

from synthetic import Lesion, draw_tissue, write_cohort, write_svs

NOTE = "Demo model, trained on drawings. It says nothing about real slides."


def run(folder, line):
    print(f"\n$ {line}", flush=True)
    command, *arguments = shlex.split(line)
    if status := subprocess.run(
        [Path(sys.executable).with_name(command), *arguments], cwd=folder, check=False
    ).returncode:
        sys.exit(status)


def main(folder):
    print(f"Drawing 32 slides in {folder}", flush=True)
    write_cohort(folder, train=24, test=8)
    lesion = Lesion(x=4000, y=1800, radius=600)
    write_svs(folder / "unseen.svs", draw_tissue(1000, 6144, 4608, lesion))
    run(
        folder,
        "mil-train croco --slides slides --labels labels.csv --annotations annotations"
        " --encoder resnet18 --patch-um 96 --patch-px 96 --out run",
    )
    run(folder, f"mil-export run/model.pt --no-int8 --note '{NOTE}'")
    run(folder, "mil-infer unseen.svs")
    print("\nThat encoded only a part of the patches. To compare, the next command encodes them all.")
    run(folder, "mil-infer unseen.svs --exhaustive --out exhaustive")
    results = folder / "results" / "unseen"
    print(f"\nThe lesion was planted at x = {lesion.x}, y = {lesion.y}, up and right of the centre.")
    print(f"Heatmap: {results / 'heatmap.png'}\nReport:  {results / 'report.html'}")
    print(f"To zoom in and review it: cd {folder} && {Path(sys.executable).with_name('mil-serve')} --slides .")
    print("This model is for the demo only. Train your own before you score real slides.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
