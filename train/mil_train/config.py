"""Every training setting. `--config` reads this as TOML, and a run writes it back in full."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from mil_engine.core.errors import UsageError, first_line
from mil_engine.core.records import Record
from mil_engine.core.storage import require_version
from mil_train.catalogue import BACKBONES, METHODS, RIVALS

FORMAT_VERSION = 2

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def _one_of(names: Collection[str]) -> AfterValidator:
    def known(name: str) -> str:
        if name not in names:
            raise ValueError(f"choose from {', '.join(names)}")
        return name

    return AfterValidator(known)


MethodName = Annotated[str, _one_of(METHODS)]
RivalName = Annotated[str, _one_of(RIVALS)]
BackboneName = Annotated[str, _one_of(BACKBONES)]


class ModelConfig(Record):
    width: int = Field(default=128, ge=8, le=1024, multiple_of=8)
    dropout: Rate = 0.25
    projection: Literal["linear", "cnn"] = "linear"
    """`cnn` learns from bags of 32 px images in place of features."""
    patch_branch: Literal["instance", "bag"] = "instance"
    """`bag` makes the second branch another backbone: CroCo's "bag cls. + bag cls."."""
    patch_pooling: Literal["max", "log_mean_exp", "format_1"] = "log_mean_exp"
    """`format_1` is how checkpoints of that format pool: the larger the bag, the nearer to its maximum."""
    pooling_gradient: Share = 0.02
    """How much of the slide label's gradient passes `log_mean_exp`."""
    encoder: Literal["separate", "shared", "led", "auto"] = "separate"
    """`led` is shared, but only one branch trains it: the patch branch, or in subtyping the bag branch.

    `auto` is `led`, unless held-out slides show that lesions are large.
    """
    patch_vote: Share | Literal["auto"] = 0.0
    """The second branch's share in the logits, given a negative class. `auto` weighs all votes on held-out slides."""
    damping: NonNegativeFloat = 20.0
    """How hard to damp the directions in which a patch differs from its twin."""
    gated: bool = True
    """The attention of ABMIL, CLAM and DTFD-MIL."""
    distil: Literal["afs", "maxs", "maxmins"] = "afs"
    """DTFD-MIL only."""


class TrainingConfig(Record):
    members: int = Field(default=5, ge=1, le=5)
    """Networks trained and averaged. Each is validated on another fifth of the labelled patients."""
    epochs: PositiveInt = 5
    min_steps: PositiveInt = 2000
    """Like the rate and the decays below, it is stated for one bag a step, and is scaled for more."""
    bags_per_step: int = Field(default=8, ge=1, le=32)
    """At most: a short run takes fewer."""
    max_patches: Annotated[int, Field(ge=16)] | Literal["all"] = 1024
    """A step sees a sample of a larger bag."""
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 0.0025
    """An L2 penalty on the matrices, at 100 labelled slides. It falls with the square root of their number."""
    averaging: Rate = 0.995
    """The decay of the moving average of the weights, which is what gets validated and kept."""
    teacher_decay: Rate = 0.99
    patience: PositiveInt = 8
    """Of 20 rounds."""
    min_validation: PositiveInt = 8
    """Patients per class that a fifth must hold; with fewer, the schedule is fixed."""
    cache_gb: NonNegativeFloat = 2.0


class C2AugConfig(Record):
    fusion_probability: Share = 0.5
    views: PositiveInt = 4
    mask: Literal["row", "element", "top_k", "none"] = "row"
    fusion: Literal["blend", "add"] = "blend"
    max_blend: Share = 0.3
    max_fused: NonNegativeInt = 2048
    """0 is all."""
    full_attention: bool = False
    """Queries, keys and values as wide as the features, in place of narrow keys and the donors themselves."""
    fusion_keeps_input: bool = True
    expansion: bool = True
    expansion_limit: Literal["own_size", "largest_bag"] = "own_size"
    expansion_keeps_input: bool = True
    compression: bool = True
    max_ratio: int = Field(default=4, ge=2)
    donor_bags: NonNegativeInt = 0
    """0 is all."""
    donor_counts: Literal["random", "equal"] = "random"
    distinct_donors: bool = False
    reservoir: PositiveInt = 32_768
    clean_loss: bool = True
    alpha: NonNegativeFloat = 0.1
    bag_temperature: PositiveFloat = 0.2
    bank: PositiveInt = 256
    beta: NonNegativeFloat = 0.1
    groups_of: Literal["inputs", "outputs"] = "inputs"
    """The patches as they enter the backbone, or as they leave it."""
    prototypes: PositiveInt = 8
    student_temperature: PositiveFloat = 0.1
    teacher_temperature: PositiveFloat = 0.04
    group_kl: Literal["teacher_student", "student_teacher"] = "teacher_student"
    empty_groups: Literal["skip", "prototype"] = "skip"


class CrocoConfig(Record):
    tau: NonNegativeFloat = 1.0
    ramp: bool = True
    levels: Literal["both", "bag", "instance"] = "both"
    directions: Literal["both", "bag_to_instance", "instance_to_bag"] = "both"
    true_negatives: bool = True
    pseudo_labels: Literal["mixture", "sigmoid", "min_max"] = "mixture"
    """The last two are each branch's own scores: `min_max` of the attention, or the `sigmoid` of its logits."""
    c2aug: bool = False
    """Apply C²Aug to the labelled bags."""


class RivalsConfig(Record):
    weight: NonNegativeFloat = 1.0
    """Of the loss on the pseudo-bag, or on the unlabelled bag."""
    mixed_share: Share = 0.5
    alpha: PositiveFloat = 1.0
    key_share: float = Field(default=0.25, gt=0, le=1)
    noise: NonNegativeFloat = 0.1
    dropout: Rate = 0.5
    confidence: Share = 0.95


class Config(Record):
    format_version: int = FORMAT_VERSION
    method: MethodName = "baseline"
    rival: RivalName | None = None
    backbone: BackboneName = "abmil"
    preset: Literal["default", "paper"] = "default"
    seed: NonNegativeInt = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    labelled_fraction: float = Field(default=1.0, gt=0, le=1)
    negative_class: str | None = None
    target_sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    target_specificity: Annotated[float, Field(gt=0, le=1)] | None = None
    rule_out: Annotated[float, Field(gt=0, lt=1)] | None = None
    rule_in: Annotated[float, Field(gt=0, lt=1)] | None = None
    prevalence: Annotated[float, Field(gt=0, lt=1)] | None = None
    class_order: list[str] | None = None
    bag: Literal["slide", "patient"] | None = None
    learn_outlines: bool = False
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    c2aug: C2AugConfig = C2AugConfig()
    croco: CrocoConfig = CrocoConfig()
    rivals: RivalsConfig = RivalsConfig()

    def toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


Settings = dict[str, Any]

# Where a method's defaults differ from those above.
METHOD_DEFAULTS: dict[str, Settings] = {
    "c2aug": {"model": {"patch_vote": "auto"}},
    "croco": {"model": {"patch_vote": "auto", "encoder": "auto"}},
}

PAPER: Settings = {
    "model": {"patch_vote": 0.0, "damping": 0.0},
    "training": {"members": 1, "averaging": 0.0, "bags_per_step": 1, "max_patches": "all"},
    "c2aug": {
        "fusion_probability": 1.0,
        "fusion": "add",
        "max_fused": 0,
        "full_attention": True,
        "distinct_donors": True,
        "groups_of": "outputs",
        "expansion_limit": "largest_bag",
        "clean_loss": False,
        "teacher_temperature": 0.1,
        "group_kl": "student_teacher",
        "empty_groups": "prototype",
    },
    "croco": {"ramp": False, "pseudo_labels": "min_max"},
}
PAPER_CROCO: Settings = {
    "model": {"encoder": "shared", "gated": False, "patch_pooling": "max"},
    "training": {"optimiser": "sgd", "learning_rate": 1e-3},
}


def merged(*layers: Settings) -> Settings:
    """Later layers win, key by key within each table."""
    settings: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            below = settings.get(key)
            settings[key] = below | value if isinstance(value, dict) and isinstance(below, dict) else value
    return settings


def _implied(settings: Settings) -> Settings:
    """What its method and preset set."""
    method = str(settings.get("method"))
    paper = (PAPER, PAPER_CROCO if method == "croco" else {}) if settings.get("preset") == "paper" else ()
    return merged(METHOD_DEFAULTS.get(method, {}), *paper)


def _for_choice(stored: Settings, chosen: Settings) -> Settings:
    """A run's own file states every setting, so it would undo another method or preset that is chosen over it."""
    own, wanted = _implied(chosen | stored), _implied(chosen)
    return {
        name: {
            key: value for key, value in table.items() if own.get(name, {}).get(key) == wanted.get(name, {}).get(key)
        }
        if isinstance(table, dict)
        else table
        for name, table in stored.items()
    }


def resolve(file: Path | None = None, **given: Any) -> Config:
    """Defaults, then the preset, then the TOML `file`, then whatever of `given` is not None.

    Where the file names another method or preset than is given, the settings in which those differ are the given one's.
    """
    stored: Settings = {}
    if file:
        try:
            stored = tomllib.loads(file.read_text("utf-8-sig"))
        except ValueError as error:
            raise UsageError(f"{file}: not UTF-8 TOML ({first_line(error)})") from error
        require_version(stored.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file, UsageError)
    given = {key: value for key, value in given.items() if value is not None}
    chosen = merged(_for_choice(stored, stored | given), given)
    if chosen.get("rival") and (method := chosen.get("method", "baseline")) != "baseline":
        raise UsageError(f"a rival takes the place of {method}; run `mil-train baseline --rival {chosen['rival']}`")
    try:
        return Config.model_validate(merged(_implied(chosen), chosen, {"format_version": FORMAT_VERSION}))
    except ValidationError as error:
        fault = error.errors()[0]
        setting = ".".join(map(str, fault["loc"]))
        raise UsageError(f"{f'{file}: ' if file else ''}{setting}: {fault['msg']}; see docs/training.md") from error
