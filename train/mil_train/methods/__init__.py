"""Training methods. Each turns a step's bags into a loss, for the one loop in `mil_train.loop`."""

from mil_train.cohort.splits import Division
from mil_train.config import Config
from mil_train.methods.base import Method
from mil_train.methods.c2aug import C2Aug
from mil_train.methods.croco import Croco
from mil_train.methods.croco_mixture import MixtureCroco
from mil_train.model import Network


def build_method(network: Network, config: Config, division: Division) -> Method:
    if config.method != "croco":
        method = Method(network)
    else:
        method = (MixtureCroco if config.croco.pseudo_labels == "mixture" else Croco)(network, config.croco)
    if config.method == "c2aug" or (config.method == "croco" and config.croco.c2aug):
        return C2Aug(method, config.c2aug, division.labelled)
    return method
