"""Reading and writing one slide's features."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from mil_engine.core import limits
from mil_engine.core.arrays import Floats, Ints
from mil_engine.core.errors import Fault, InputError, first_line
from mil_engine.core.storage import replacing, require_version
from mil_engine.inputs.features.bag import Bag, Layout, Origin, Twins
from mil_engine.inputs.features.torch_tensor import read_tensor
from mil_engine.inputs.source import Source
from mil_engine.model.recipe import PeerRecipe, Recipe

FORMAT_VERSION = 4
FEATURE_KEYS = ("features", "feats")
OLD_STAMP_UM, OLD_STAMP_STEP = 256.0, 224


def _checksum(features: Floats, layout: Layout, twins: Twins | None) -> str:
    content = hashlib.sha256(np.ascontiguousarray(features, np.float32).data)
    content.update(np.ascontiguousarray(layout.coords, np.int64).data)
    for array in vars(twins).values() if twins else ():
        content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()


def write_features(path: Path, bag: Bag, precision: str, source: str) -> None:
    """`source` identifies the slide and options, so that a rerun knows whether the file is current."""
    features, layout, recipe, twins = bag.features, bag.layout, bag.recipe, bag.twins
    assert layout and recipe
    # Built in memory: HDF5 reports a full disk late, and sometimes only by crashing.
    with h5py.File.in_memory() as file:
        file["features"], file["coords"] = features, layout.coords
        for name, array in vars(twins).items() if twins else ():
            file[f"twins/{name}"] = array
        file["features"].attrs["encoder"] = recipe.encoder
        file["coords"].attrs.update(patch_size=layout.size, patch_level=0, patch_size_level0=layout.size)
        file.attrs.update(
            format_version=FORMAT_VERSION,
            recipe=np.bytes_(recipe.model_dump_json().encode()),
            sha256=np.bytes_(_checksum(features, layout, twins)),
            source=np.bytes_(source),
            precision=np.bytes_(precision),
            mpp=layout.mpp,
            origin=layout.origin,
            damaged_patches=bag.damaged,
            mpp_assumed=layout.mpp_assumed,
            doubts=np.bytes_(json.dumps(list(bag.doubts))),
        )
        if bag.stain_depth is not None:
            file.attrs["stain_depth"] = bag.stain_depth
        if layout.focus is not None:
            file["focus"] = layout.focus
        if bag.origin:
            file.attrs["slide"] = np.bytes_(bag.origin.model_dump_json().encode())
        file.flush()
        with replacing(path) as partial:
            partial.write_bytes(file.id.get_file_image())


def written_from(path: Path) -> tuple[Recipe | None, str]:
    """The recipe and `source` of an existing file; no recipe if another tool wrote it."""
    with h5py.File(path, locking=False) as file:
        return _recipe(file, path), file.attrs.get("source", b"").decode()


def _origin(file: h5py.File) -> Origin | None:
    return Origin.model_validate_json(file.attrs["slide"]) if "slide" in file.attrs else None


def origin_of(path: Path) -> Origin | None:
    """None for any file but one of ours, from format 2 on."""
    with suppress(OSError, ValueError), h5py.File(path, locking=False) as file:
        return _origin(file)
    return None


def _recipe(file: h5py.File, path: Path) -> Recipe | None:
    if "recipe" not in file.attrs and "format_version" not in file.attrs:
        return None
    require_version(int(file.attrs["format_version"]), FORMAT_VERSION, path, InputError)
    return Recipe.model_validate_json(file.attrs["recipe"])


def _matrix(stored: Any) -> Floats:
    """Check an array's shape, before reading it if it is still on disk."""
    shape = stored.shape[1:] if len(stored.shape) == 3 and stored.shape[0] == 1 else stored.shape
    if len(shape) != 2 or stored.dtype.kind != "f":
        raise InputError(f"holds {stored.dtype} of shape {stored.shape}; features are floats, a row per patch")
    if not all(shape):
        raise InputError("holds no patches; extract this slide again, or leave it out")
    if shape[0] > limits.PATCHES or shape[1] > limits.FEATURE_WIDTH:
        raise InputError(
            f"{shape} is over the limit of {limits.PATCHES:,} patches of {limits.FEATURE_WIDTH:,} features"
        )
    with np.errstate(all="ignore"):
        features = np.require(np.asarray(stored).reshape(shape), np.float32, ["C", "W"])
    if not np.isfinite(features).all():
        raise InputError("its features hold NaN or infinity; extract this slide again")
    return features


def _coords(stored: Any, count: int) -> NDArray[np.float64]:
    if stored.shape not in ((count, 2), (1, count, 2)):
        raise InputError(f"holds {count} patches but coordinates of shape {stored.shape}; extract this slide again")
    coords = np.asarray(stored, np.float64).reshape(count, 2)
    if not (np.abs(coords) <= limits.SLIDE_SIDE_PX).all():
        raise InputError("its coordinates lie outside any slide; extract this slide again")
    return coords


def _layout(coords: NDArray[np.float64], size: float | None) -> Layout:
    """Without a stated size, a patch is as large as the commonest step to the next one in its column."""
    whole: Ints = np.rint(coords).astype(np.int64)
    if not size:
        steps = np.abs(np.diff(np.unique(whole, axis=0), axis=0)).max(axis=1)
        size = int(np.bincount(steps[steps > 0], minlength=2)[1:].argmax()) + 1
    if not 1 <= size <= limits.SLIDE_SIDE_PX:
        raise InputError(f"states a patch size of {size}; extract this slide again")
    return Layout(whole, round(size))


def _clam_patch_size(path: Path) -> float | None:
    """CLAM keeps the size in a sibling folder, in pixels of the level it read. This is in those of level 0."""
    sibling = path.parent.parent / "patches" / f"{path.stem}.h5"
    if not sibling.is_file():
        return None
    with h5py.File(sibling, locking=False) as file:
        size, downsample = file["coords"].attrs["patch_size"], file["coords"].attrs.get("downsample", 1)
    return float(size * np.ravel(downsample)[0])


def _ours(file: h5py.File, features: Floats, recipe: Recipe) -> Bag:
    layout = _layout(_coords(file["coords"], len(features)), file["coords"].attrs["patch_size_level0"])
    twins = Twins(**{name: stored[()] for name, stored in file["twins"].items()}) if "twins" in file else None
    stated = file.attrs
    if stated["sha256"].decode() != _checksum(features, layout, twins):
        raise InputError("its features do not match their checksum; extract this slide again")
    x, y = stated["origin"].tolist()
    focus = np.asarray(file["focus"], np.float32).reshape(len(features)) if "focus" in file else None
    layout = replace(
        layout, mpp=float(stated["mpp"]), origin=(x, y), mpp_assumed=bool(stated.get("mpp_assumed")), focus=focus
    )
    return Bag(
        features,
        layout,
        recipe,
        twins=twins,
        stain_depth=stated.get("stain_depth"),
        damaged=int(stated.get("damaged_patches", 0)),
        doubts=json.loads(stated.get("doubts", "[]")),
        origin=_origin(file),
    )


def _peers(file: h5py.File, key: str, features: Floats, path: Path, mpp: float | None) -> Bag:
    name = file[key].attrs.get("encoder", file.attrs.get("extractor"))
    encoder = (name.decode() if isinstance(name, bytes) else name) or None
    if "coords" not in file:
        return Bag(features, peer=PeerRecipe(encoder=encoder))
    coords, stated = _coords(file["coords"], len(features)), file["coords"].attrs
    patch_um = file.attrs.get("tile_size_um", file.attrs.get("tile_size"))
    if key == "feats" and not patch_um and not (coords % OLD_STAMP_STEP).any():
        coords, patch_um = coords * OLD_STAMP_UM / OLD_STAMP_STEP, OLD_STAMP_UM
    if patch_um:  # STAMP: all in µm
        layout = replace(_layout(coords / (mpp or 1), patch_um / (mpp or 1)), in_pixels=bool(mpp))
        patch_px = file.attrs.get("tile_size_px")
    else:
        size = _clam_patch_size(path)
        patch_px = size or stated.get("patch_size")
        layout = _layout(coords, stated.get("patch_size_level0") or size)
        if magnification := stated.get("target_magnification"):  # TRIDENT: 20x is a nominal 0.5 µm/px
            patch_um = stated["patch_size"] * 10 / magnification
    peer = PeerRecipe(encoder=encoder, patch_um=patch_um and float(patch_um), patch_px=patch_px and round(patch_px))
    return Bag(features, replace(layout, mpp=mpp, mpp_assumed=bool(mpp)), peer=peer)


def _read_hdf5(path: Path, mpp: float | None) -> Bag:
    with h5py.File(path, locking=False) as file:
        recipe = _recipe(file, path)
        key = next((key for key in FEATURE_KEYS if key in file), None)
        if key is None:
            raise InputError("holds no `features`; give the feature file, not the file of patch coordinates")
        features = _matrix(file[key])
        return _ours(file, features, recipe) if recipe else _peers(file, key, features, path, mpp)


def _read_npz(path: Path, member: str | None) -> Bag:
    with np.load(path) as archive:
        if member is not None:
            return Bag(_matrix(archive[member]))
        features = _matrix(archive[next((key for key in FEATURE_KEYS if key in archive), archive.files[0])])
        return Bag(features, _layout(_coords(archive["coords"], len(features)), None) if "coords" in archive else None)


def read_features(source: Source, mpp: float | None = None) -> Bag:
    """`mpp` is the slide's scale, for files that do not state it. Raises `InputError`, without the file's name."""
    path = source.path
    if not path.is_file():
        raise InputError("no such file; check the path", Fault.MISSING)
    try:
        match path.suffix.lower():
            case ".pt":
                return Bag(_matrix(read_tensor(path)))
            case ".npy":
                return Bag(_matrix(np.load(path, mmap_mode="r")))
            case ".npz":
                return _read_npz(path, source.member)
            case _:
                return _read_hdf5(path, mpp)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # parsers of a damaged file fail in any way
        raise InputError(f"not a readable feature file ({first_line(error)}); copy or extract it again") from error
