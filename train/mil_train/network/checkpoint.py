"""`model.pt`: the weights and all that export needs. It holds no slide or patient id."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from mil_engine.core.errors import MilError, ModelError, UsageError, first_line
from mil_engine.core.storage import require_version, write_bytes
from mil_engine.model.card import Card
from mil_engine.model.recipe import PeerRecipe, Recipe
from mil_engine.model.rules import Rules
from mil_train.config import BackboneName, ModelConfig
from mil_train.network.ensemble import Blend, Ensemble
from mil_train.network.model import Network

FORMAT_VERSION = 4


def save_tensors(path: Path, content: object) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


class Description(Rules):
    method: str
    backbone: BackboneName
    model: ModelConfig
    recipe: Recipe | None
    peer: PeerRecipe = PeerRecipe()
    trained_on: list[str] = []
    """The training slides' marks, which are hashes of their content."""

    @property
    def width(self) -> int:
        return len(self.summary.mean)


@dataclass(frozen=True)
class Checkpoint:
    about: Description
    ensemble: Ensemble
    card: Card | None = None

    def save(self, path: Path) -> None:
        members = [{name: value.cpu() for name, value in each.state_dict().items()} for each in self.ensemble.members]
        blend = self.ensemble.blend and {name: value.cpu() for name, value in self.ensemble.blend.state_dict().items()}
        records = {"about": self.about.model_dump(), "card": self.card and self.card.model_dump()}
        save_tensors(path, {"format_version": FORMAT_VERSION, **records, "members": members, "blend": blend})

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.is_file():
            raise UsageError(f"{path}: no checkpoint there; give the model.pt that `mil-train` wrote")
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load ignores the checksums
                    raise ModelError(f"{path}: damaged; copy it again")
            stored = torch.load(path, map_location="cpu", weights_only=True)
            version = stored.get("format_version") if isinstance(stored, dict) else None
            require_version(version, FORMAT_VERSION, path, ModelError)
            if version == 1 and stored["about"]["model"]["patch_pooling"] == "log_mean_exp":
                stored["about"]["model"]["patch_pooling"] = "format_1"
            about = Description.model_validate(stored["about"])
            card = Card.model_validate(stored["card"]) if stored.get("card") else None
            members = [Network(about.width, about.task, about.backbone, about.model) for _ in stored["members"]]
            for member, state in zip(members, stored["members"], strict=True):
                member.load_state_dict(state)
            blend = Blend(about.width, about.task) if about.model.patch_vote == "auto" else None
            if blend:
                blend.load_state_dict({"bias": blend.bias} | stored["blend"])  # none before format 3
        except MilError:
            raise
        except Exception as error:  # parsers of a damaged file fail in any way
            raise ModelError(
                f"{path}: not a SlideMIL checkpoint ({first_line(error)}); give mil-train's model.pt"
            ) from error
        return cls(about, Ensemble(members, blend).eval().requires_grad_(False), card)
