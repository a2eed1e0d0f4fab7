"""The encoders known by name. Each row follows its model card, or how TRIDENT loads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mil_engine.core.precision import Precision
from mil_engine.model.recipe import Pooling, Recipe, Resample

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Preset:
    hub_id: str
    architecture: str | None
    """A timm model name, or None for a transformers model."""
    licence: str
    pooling: Pooling = "class_token"
    arguments: Mapping[str, object] = field(default_factory=dict)
    """For timm. `mlp_layer` and `act_layer` name timm's layers."""
    patch_px: int = 224
    crop_px: int | None = None
    resample: Resample = "bilinear"
    mean: Triple = (0.485, 0.456, 0.406)
    std: Triple = (0.229, 0.224, 0.225)
    precisions: tuple[Precision, ...] = ("bf16", "fp16")
    """The 16-bit types, the preferred first. Transformers can overflow fp16."""


_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_NON_COMMERCIAL = "CC BY-NC-ND 4.0: non-commercial academic research only; gated"
_H_OPTIMUS = Preset(
    "bioptimus/H-optimus-0",
    "vit_giant_patch14_reg4_dinov2",
    "Apache 2.0; gated",
    arguments={"img_size": 224},
    mean=(0.707223, 0.578729, 0.703617),
    std=(0.211883, 0.230117, 0.177517),
)

PRESETS = {
    "resnet50": Preset(
        "timm/resnet50.tv_in1k",
        "resnet50",
        "BSD 3-Clause",
        "mean",
        {"features_only": True, "out_indices": (3,)},
        precisions=("fp16", "bf16"),
    ),
    "resnet18": Preset("timm/resnet18.a1_in1k", "resnet18", "Apache 2.0", "mean", precisions=("fp16", "bf16")),
    "gigapath": Preset(
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        "research only; its model card rules out any deployed use; gated",
        arguments={"img_size": 224, "patch_size": 16},
        patch_px=256,
        crop_px=224,
        resample="bicubic",
    ),
    "uni": Preset("MahmoodLab/UNI", "vit_large_patch16_224", _NON_COMMERCIAL, arguments={"init_values": 1e-5}),
    "uni2": Preset(
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        _NON_COMMERCIAL,
        arguments={
            **_SWIGLU,
            "embed_dim": 1536,
            "depth": 24,
            "num_heads": 24,
            "mlp_ratio": 2.66667 * 2,
            "init_values": 1e-5,
            "no_embed_class": True,
            "reg_tokens": 8,
        },
    ),
    "virchow2": Preset(
        "paige-ai/Virchow2",
        "vit_huge_patch14_224",
        _NON_COMMERCIAL,
        "class_token+mean",
        {**_SWIGLU, "mlp_ratio": 5.3375, "init_values": 1e-5, "reg_tokens": 4, "global_pool": ""},
        resample="bicubic",
    ),
    "virchow": Preset(
        "paige-ai/Virchow",
        "vit_huge_patch14_224",
        "see its model card; gated",
        "class_token+mean",
        {**_SWIGLU, "mlp_ratio": 5.3375, "init_values": 1e-5, "global_pool": ""},
        resample="bicubic",
    ),
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": replace(_H_OPTIMUS, hub_id="bioptimus/H-optimus-1", licence="see its model card; gated"),
    "phikon": Preset("owkin/phikon", None, "Owkin non-commercial licence"),
    "phikon-v2": Preset("owkin/phikon-v2", None, "see its model card"),
    "midnight": Preset("kaiko-ai/midnight", None, "see its model card", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
}


def licence_of(recipe: Recipe | None) -> str:
    """Empty for an encoder that is no preset."""
    return PRESETS[recipe.encoder].licence if recipe and recipe.encoder in PRESETS else ""
