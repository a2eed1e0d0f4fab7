"""Training methods. Each turns a step's bags into a loss, for the one loop in `mil_train.training.loop`."""

from mil_engine.core.errors import CohortError
from mil_train.cohort.splits import Division
from mil_train.config import Config
from mil_train.methods.base import Method
from mil_train.methods.c2aug.method import C2Aug
from mil_train.methods.croco.default import MixtureCroco
from mil_train.methods.croco.paper import Croco
from mil_train.methods.mixture import SharePrior
from mil_train.methods.rivals import AUGMENTING, SEMI_SUPERVISED
from mil_train.methods.rivals.mixing import ReadBags
from mil_train.network.model import Network


def build_method(network: Network, config: Config, division: Division, share: SharePrior, read: ReadBags) -> Method:
    if config.rival in AUGMENTING:
        return AUGMENTING[config.rival](network, share, config.rivals, division.labelled, read)
    if config.rival:
        if not division.unlabelled:
            raise CohortError(f"{config.rival} needs unlabelled slides; list some, or give --labelled-fraction")
        return SEMI_SUPERVISED[config.rival](network, share, config.rivals)
    if config.method != "croco":
        method = Method(network, share)
    else:
        method = (MixtureCroco if config.croco.pseudo_labels == "mixture" else Croco)(network, share, config.croco)
    if config.method == "c2aug" or (config.method == "croco" and config.croco.c2aug):
        return C2Aug(method, config.c2aug, division.labelled)
    return method
