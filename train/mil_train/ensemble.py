"""The trained model: a few networks, whose votes on a slide are averaged and weighed."""

import torch
from torch import Tensor, nn

from mil_train.model import Branches, Network

LEAST_SHARE = 1e-7
# Of the log of the training slides' usual size. At 1, one patch can decide a slide of that size, and no larger one.
CUTS = (0.5, 1.0)
VOTES = ("bag branch", "likely patches", "clear patches", "mean features")
# Where the weights start. A slide is held out by one network, which understates how well the bag branches do together.
LESION_PRIOR, SUBTYPE_PRIOR = (0.5, 0.1, 0.35, 0.05), (0.85, 0.05, 0.05, 0.05)


class Blend(nn.Module):
    """The `VOTES`, and their weights. No vote changes when a bag is repeated, so size alone moves no answer."""

    cuts: Tensor
    weights: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("cuts", torch.tensor(CUTS))
        self.register_buffer("weights", torch.ones(len(VOTES)) / len(VOTES))
        self.regression = nn.Linear(features, classes)

    def network_votes(self, network: Network, out: Branches) -> Tensor:
        """[V - 1, classes]: the bag branch, and for each cut the log odds of the share of patches above it.

        A patch counts at most once, so the rare false alarms that every large slide holds do not add up.
        """
        evidence = out.patch.evidence.expand(-1, out.bag.logits.shape[1])
        logits = [out.bag.logits]
        for cut in self.cuts.unbind():
            above, below = ((sign * (evidence - cut)).sigmoid().mean(0, keepdim=True) for sign in (1, -1))
            logits.append(((above + LEAST_SHARE) / (below + LEAST_SHARE)).log() + cut)
        return network.over_classes(torch.cat(logits))


class Ensemble(nn.Module):
    """What `head.onnx` computes: features [N, D] to bag logits [1, classes], patch scores [N, K], attention [N].

    Without a `blend`, the branches have the fixed shares that `model.patch_vote` gives them.
    """

    def __init__(self, members: list[Network], blend: Blend | None = None) -> None:
        super().__init__()
        self.members = members
        self.networks = nn.ModuleList(members)
        self.blend = blend

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = []
        for member in self.members:
            out = member.on_raw(features)
            votes = self.blend.network_votes(member, out) if self.blend else member.class_logits(out)
            outputs.append((votes, member.patch_logits(out), out.bag.attention[0]))
        logits, evidence, attention = (torch.stack(each).mean(0) for each in zip(*outputs, strict=True))
        if self.blend:
            votes = torch.cat([logits, self.blend.regression(features.mean(0, keepdim=True))])
            logits = self.blend.weights[None] @ votes
        return logits, evidence.sigmoid(), attention
