"""The sizes in a result against those of planted lesions, beside what touching hot patches alone would give.

python benchmarks/lesions.py --model demo/model.mil                  drawn tissue
python benchmarks/lesions.py --model mosaic.mil --pool valid.tar.gz  real patches, for a model of 96 µm patches
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import shapely
from scipy import ndimage

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from mil_engine import Scorer
from mosaic import CELL_PX, Pool, fill, write_slide
from synthetic import Lesion, draw_tissue, write_svs

WIDTH, HEIGHT = 40 * CELL_PX, 32 * CELL_PX  # at 1 µm/px
# Each lesion's length, its width, and its offset along its length, in µm. The longest comes first.
SHAPES = {
    "Round, 0.4 mm": [(400, 400, 0)],
    "Round, 0.8 mm": [(800, 800, 0)],
    "Round, 2 mm": [(2000, 2000, 0)],
    "1.5 by 0.4 mm": [(1500, 400, 0)],
    "0.8 and 0.5 mm, 0.5 mm apart": [(800, 800, -500), (500, 500, 650)],
}


def planted(rng, shape, step):
    """The ellipses' mask, sampled every `step` pixels, at a random place and angle."""
    y, x = np.ogrid[step / 2 : HEIGHT : step, step / 2 : WIDTH : step]
    places = (x - WIDTH / 2 + 1j * (y - HEIGHT / 2) + rng.uniform(-100, 100, 2) @ [1, 1j]) * 1j ** rng.uniform(0, 4)
    return np.any([np.hypot((places.real - at) / long, places.imag / wide) < 0.5 for long, wide, at in shape], axis=0)


def write(path, rng, shape, pool):
    if pool:
        lesion = planted(rng, shape, CELL_PX)
        write_slide(path, pool, fill(rng, pool, np.ones_like(lesion), lesion), 1.0, "ycbcr")
    else:
        seed, everywhere = rng.integers(10**6), Lesion(WIDTH // 2, HEIGHT // 2, 1400)
        healthy, ill = (draw_tissue(seed, WIDTH, HEIGHT, lesion) for lesion in (None, everywhere))
        write_svs(path, np.where(planted(rng, shape, 1)[..., None], ill, healthy))


def touching(coords, size, scores):
    """The longest group of hot patches that share a side, and the area of all, in mm."""
    cells, hot = coords[scores >= 0.5] // size, np.zeros((HEIGHT // size, WIDTH // size), bool)
    hot[cells[:, 1], cells[:, 0]] = True
    groups, count = ndimage.label(hot)
    spans = [0]
    for number in range(1, count + 1):
        hull = shapely.get_coordinates(shapely.multipoints(np.argwhere(groups == number)).convex_hull) @ [1, 1j]
        spans.append(np.abs(hull[:, None] - hull).max() + 1)
    return max(spans) * size / 1000, hot.sum() * (size / 1000) ** 2


def scored(model, pool, repeats, seed):
    rng = np.random.default_rng(seed)
    with Scorer(model) as scorer, tempfile.TemporaryDirectory() as scratch:
        for name, shape in SHAPES.items():
            results = []
            for _ in range(repeats):
                write(path := Path(scratch) / "slide.svs", rng, shape, pool)
                results.append(scorer.score(path))
            yield name, results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--pool", type=Path, help="as for mosaic.py")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print("| Planted | Called positive | Largest region, mm | By touching | True area, mm² | Area | By touching |")
    print("|---" * 7 + "|")
    for name, results in scored(given.model, given.pool and Pool(given.pool, [1, 4]), given.repeats, given.seed):
        sizes = []
        for result in (result for result in results if result.area_mm2 is not None):
            patches = result.patch_map
            length, area = touching(patches.coords, patches.size, patches.scores[result.label])
            sizes.append((result.largest_region_mm, length, result.area_mm2, area))
        cells = [f"{np.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in zip(*sizes, strict=True)]
        cells.insert(2, f"{sum(np.pi / 4e6 * long * wide for long, wide, _ in SHAPES[name]):.2f}")
        print(f"| {name} | {len(sizes)} of {len(results)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
