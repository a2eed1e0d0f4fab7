"""The exported model: a folder with a manifest and the files that it vouches for."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import JsonValue, ValidationError, model_validator

from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import ModelError, UsageError
from mil_engine.core.precision import Precision
from mil_engine.core.records import Record
from mil_engine.core.storage import digest, file_sha256, require_version, write_text
from mil_engine.model.card import Card, card_rows
from mil_engine.model.recipe import PeerRecipe, Recipe
from mil_engine.model.rules import Rules

FORMAT_VERSION = 5
FORMAT_1_INT8_LIMIT = 0.7  # no other check had it
MANIFEST, CARD, HEAD, PROBES = "manifest.json", "model_card.txt", "head.onnx", "probes.npz"
REMEDY = "copy the bundle again, or export it again"


def encoder_file(precision: Precision) -> str:
    return "encoder.onnx" if precision == "fp32" else f"encoder.{precision}.onnx"


class Check(Record):
    """One comparison made at export."""

    what: str
    error: float
    limit: float


class Plan(Record):
    """A TensorRT engine built from the ONNX file `source`, and what it fits."""

    file: str
    source: str
    runtime: str
    gpu: str
    max_rows: int


class Manifest(Rules):
    format_version: int = FORMAT_VERSION
    screening: JsonValue = None
    no_screener: str = ""
    """Scoring uses neither. Stored bundles have both, and `screening` is part of their hash."""
    recipe: Recipe | None
    """None for a model trained on features of unknown origin, which scores feature files only."""
    recipe_stated: bool = False
    """The recipe is the user's word on another tool's features."""
    peer: PeerRecipe = PeerRecipe()
    """What that tool's files said."""
    note: str = ""
    precisions: list[Precision]
    """Those that passed the export's checks, in the order in which `auto` tries them on a GPU."""
    files: dict[str, str]
    """Name to SHA-256."""
    plans: list[Plan] = []
    parity: list[Check] = []
    int8_error: float | None = None
    """Of the int8 encoder's features on the probes."""
    int8_on_cpu: bool = False
    """Whether int8 passed on the user's slides in OpenVINO, which then takes it unasked."""
    card: Card | None = None
    trained_on: list[str] = []
    """Hashes of the content of the slides that it was trained or adapted on."""

    @model_validator(mode="after")
    def _holds_its_files(self) -> Self:
        if any(Path(name).name != name for name in self.files):
            raise ValueError("a file lies outside the bundle")
        return self


def _checksum(content: dict[str, object]) -> str:
    return digest(json.dumps(content, sort_keys=True))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = manifest.model_dump(mode="json")
    write_text(folder / CARD, "".join(f"{title}: {text}\n" for title, text in card_rows(manifest, manifest.card)))
    write_text(folder / MANIFEST, json.dumps(content | {"checksum": _checksum(content)}, indent=1))


@dataclass
class Bundle:
    folder: Path
    manifest: Manifest
    _verified: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, folder: Path | str | None = None) -> Self:
        """The bundle at `folder`, else at `$MIL_MODEL`, else at `./model.mil`."""
        folder = Path(folder or os.environ.get("MIL_MODEL") or "model.mil")
        path = folder / MANIFEST
        if not path.is_file():
            raise UsageError(
                f"{folder}: no model bundle there; make one with `mil-export run/model.pt`, or give --model"
            )
        try:
            content = dict(json.loads(path.read_bytes()))
            require_version(content.get("format_version"), FORMAT_VERSION, path, ModelError)
            if content.pop("checksum", None) != _checksum(content):
                raise ModelError(f"{path}: damaged or edited since export; {REMEDY}")
            if content["format_version"] == 1:
                content["int8_error"] = next(
                    (check["error"] for check in content["parity"] if check["limit"] == FORMAT_1_INT8_LIMIT), None
                )
            return cls(folder, Manifest.model_validate(content))
        except (ValueError, TypeError, ValidationError) as error:
            raise ModelError(f"{path}: not a readable manifest; {REMEDY}") from error

    @property
    def name(self) -> str:
        return (
            Path(os.path.normpath(self.folder.absolute())).name.removesuffix(".mil").encode(errors="replace").decode()
        )

    @cached_property
    def hash(self) -> str:
        """Identifies everything that decides an answer."""
        manifest = self.manifest
        graphs = sorted(item for item in manifest.files.items() if ".onnx" in item[0])
        deciding = {*Rules.model_fields, "recipe", "screening"}
        return digest(graphs, manifest.model_dump_json(include=deciding, exclude_unset=True))  # unset: an older format

    @property
    def card(self) -> list[tuple[str, str]]:
        return card_rows(self.manifest, self.manifest.card)

    @property
    def recipe(self) -> Recipe:
        if self.manifest.recipe is None:
            raise ModelError(
                f"{self.folder} was trained on features of unknown recipe, so it scores feature files only; "
                "state the recipe with `mil-export --encoder NAME --patch-um X --patch-px N`"
            )
        return self.manifest.recipe

    def file(self, name: str) -> Path:
        """The path of a member, once it and its external weights are known to be intact."""
        if name not in self.manifest.files:
            raise ModelError(f"{self.folder} holds no {name}; export it again")
        for member in {name, f"{name}.data"} & self.manifest.files.keys() - self._verified:
            path = self.folder / member
            if not path.is_file() or file_sha256(path) != self.manifest.files[member]:
                raise ModelError(f"{path}: missing or damaged; {REMEDY}")
            self._verified.add(member)
        return self.folder / name

    def probes(self) -> tuple[Pixels, Floats, Floats]:
        """Generated patches, their fp32 features, and the bag logits of those."""
        with np.load(self.file(PROBES)) as stored:
            return stored["patches"], stored["features"], stored["bag_logits"]
