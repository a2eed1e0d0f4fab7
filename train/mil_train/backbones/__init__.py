"""MIL aggregators. Each is one file, and one line in this table."""

from collections.abc import Callable

from mil_train.backbones.abmil import Abmil
from mil_train.backbones.base import Backbone
from mil_train.backbones.clam import Clam
from mil_train.backbones.dsmil import Dsmil
from mil_train.backbones.dtfd import Dtfd
from mil_train.backbones.maxpool import MaxPool
from mil_train.backbones.transmil import TransMil
from mil_train.config import BackboneName, ModelConfig

BACKBONES: dict[BackboneName, Callable[[ModelConfig, int], Backbone]] = {
    "abmil": Abmil,
    "clam": Clam,
    "dsmil": Dsmil,
    "transmil": TransMil,
    "dtfd": Dtfd,
    "maxpool": MaxPool,
}
