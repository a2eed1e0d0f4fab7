"""The methods that the two papers compare with. Each is one file, and one line in these tables."""

from mil_train.config import RivalName
from mil_train.methods.rivals.dpbaug import DpbAug
from mil_train.methods.rivals.fixmatch import FixMatch
from mil_train.methods.rivals.freematch import FreeMatch
from mil_train.methods.rivals.mean_teacher import MeanTeacher
from mil_train.methods.rivals.mixing import Mixing
from mil_train.methods.rivals.mixupmil import MixupMil
from mil_train.methods.rivals.rankmix import RankMix
from mil_train.methods.rivals.views import TwoViews

AUGMENTING: dict[RivalName, type[Mixing]] = {"mixupmil": MixupMil, "rankmix": RankMix, "dpbaug": DpbAug}
SEMI_SUPERVISED: dict[RivalName, type[TwoViews]] = {
    "mean-teacher": MeanTeacher,
    "fixmatch": FixMatch,
    "freematch": FreeMatch,
}
