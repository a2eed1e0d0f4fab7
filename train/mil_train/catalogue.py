"""Every backbone and method by name. Each is one file and one line here, and is imported only when it is used."""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class MethodEntry(NamedTuple):
    build: str
    summary: str


BACKBONES = {
    "abmil": "network.backbones.abmil:Abmil",
    "clam": "network.backbones.clam:Clam",
    "dsmil": "network.backbones.dsmil:Dsmil",
    "transmil": "network.backbones.transmil:TransMil",
    "dtfd": "network.backbones.dtfd:Dtfd",
    "maxpool": "network.backbones.maxpool:MaxPool",
}
METHODS = {
    "baseline": MethodEntry("methods.base:build", "Train a plain MIL model on the labelled slides."),
    "c2aug": MethodEntry(
        "methods.c2aug.method:build", "Train with C²Aug: cross-bag augmentation and contrastive losses."
    ),
    "croco": MethodEntry(
        "methods.croco.default:build", "Train with CroCo: two branches that teach each other, on unlabelled slides too."
    ),
}
RIVALS = {
    "mixupmil": "methods.rivals.mixupmil:MixupMil",
    "rankmix": "methods.rivals.rankmix:RankMix",
    "dpbaug": "methods.rivals.dpbaug:DpbAug",
    "mean-teacher": "methods.rivals.mean_teacher:MeanTeacher",
    "fixmatch": "methods.rivals.fixmatch:FixMatch",
    "freematch": "methods.rivals.freematch:FreeMatch",
}


def load(entry: str) -> Any:
    return resolve_name(f"mil_train.{entry}")
