"""Training methods. Each turns a step's bags into a loss, for the one loop in `mil_train.training.loop`."""

from typing import Any

from mil_engine.core.errors import CohortError
from mil_train.catalogue import METHODS, RIVALS, load
from mil_train.cohort.splits import Division
from mil_train.config import Config
from mil_train.methods.base import Method
from mil_train.methods.mixture import SharePrior
from mil_train.methods.rivals.mixing import Mixing, ReadBags
from mil_train.network.model import Network


def build_method(network: Network, config: Config, division: Division, share: SharePrior, read: ReadBags) -> Method:
    method: Method
    rival: Any = config.rival and load(RIVALS[config.rival])
    if not rival:
        method = load(METHODS[config.method].build)(network, share, config, division.labelled)
    elif issubclass(rival, Mixing):
        mixing: type[Mixing] = rival
        method = mixing(network, share, config.rivals, division.labelled, read)
    elif division.unlabelled:
        method = rival(network, share, config.rivals)
    else:
        raise CohortError(f"{config.rival} needs unlabelled slides; list some, or give --labelled-fraction")
    return method
