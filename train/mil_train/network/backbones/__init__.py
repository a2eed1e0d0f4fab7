"""MIL aggregators. Each is one file, and one line in this table."""

from collections.abc import Callable

from mil_train.config import BackboneName, ModelConfig
from mil_train.network.backbones.abmil import Abmil
from mil_train.network.backbones.base import Backbone
from mil_train.network.backbones.clam import Clam
from mil_train.network.backbones.dsmil import Dsmil
from mil_train.network.backbones.dtfd import Dtfd
from mil_train.network.backbones.maxpool import MaxPool
from mil_train.network.backbones.transmil import TransMil

BACKBONES: dict[BackboneName, Callable[[ModelConfig, int], Backbone]] = {
    "abmil": Abmil,
    "clam": Clam,
    "dsmil": Dsmil,
    "transmil": TransMil,
    "dtfd": Dtfd,
    "maxpool": MaxPool,
}
