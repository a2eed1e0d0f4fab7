"""The trained model: a few networks, whose votes on a slide are averaged and weighed."""

from itertools import product

import torch
from torch import Tensor, nn

from mil_engine.model.task import Task
from mil_train.network.model import Branches, Network

LEAST_SHARE = 1e-7
# In log likelihood ratio, as shares of log N for the training slides' usual N: a clear patch outweighs N plain ones.
CUTS = (0.5, 1.0)


def vote_priors(task: Task) -> dict[str, float]:
    """Each vote, with the weight that it starts from.

    A slide is held out by one network, which understates how well the bag branches do together.
    """
    if not task.has_negative:
        return {"bag branch": 0.85, "likely patches": 0.05, "clear patches": 0.05, "mean features": 0.05}
    if not task.has_grades:
        return {"bag branch": 0.5, "likely patches": 0.1, "clear patches": 0.35, "mean features": 0.05}
    of_any_class = {"likely patches of any class": 0.1, "clear patches of any class": 0.3}
    return {"bag branch": 0.3, "likely patches": 0.05, "clear patches": 0.2, **of_any_class, "mean features": 0.05}


class Blend(nn.Module):
    """The votes, and their weights. No vote changes when a bag is repeated, so size alone moves no answer."""

    cuts: Tensor
    weights: Tensor
    """[V, classes]"""
    bias: Tensor
    """[classes]: it makes the logits log odds, to which the odds of a peak can be added."""

    def __init__(self, features: int, task: Task) -> None:
        super().__init__()
        self.register_buffer("cuts", torch.tensor(CUTS))
        self.register_buffer(
            "weights", torch.tensor([*vote_priors(task).values()])[:, None].repeat(1, len(task.classes))
        )
        self.register_buffer("bias", torch.zeros(len(task.classes)))
        self.regression = nn.Linear(features, len(task.classes))

    def network_votes(self, network: Network, out: Branches) -> Tensor:
        """[V - 1, classes]: the bag branch, and for each cut the log odds of the share of patches above it.

        A patch counts at most once, so the rare false alarms that every large slide holds do not add up.
        """
        evidences = [out.patch.evidence]
        if network.task.has_grades:
            evidences.append(out.patch.evidence.amax(1, keepdim=True))
        logits = [out.bag.logits]
        for evidence, cut in product(evidences, self.cuts.unbind()):
            above, below = ((sign * (evidence - cut)).sigmoid().mean(0, keepdim=True) for sign in (1, -1))
            logits.append((((above + LEAST_SHARE) / (below + LEAST_SHARE)).log() + cut).expand_as(out.bag.logits))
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
            logits = (self.blend.weights * votes).sum(0, keepdim=True) + self.blend.bias
        return logits, evidence.sigmoid(), attention
