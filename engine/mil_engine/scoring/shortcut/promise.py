"""What the shortcut promises for a slide."""

from dataclasses import dataclass

from mil_engine.model.task import Task

LESION_MM, SUBTYPING_MM = 0.55, 1.1


def usual_lesion_mm(task: Task) -> float:
    """A subtype fills its tumour, so a wider lattice is enough for it."""
    return LESION_MM if task.has_negative else SUBTYPING_MM


@dataclass(frozen=True)
class Promise:
    """The defaults are those of a slide that was encoded whole."""

    lesion_mm: float = 0.0
    """No round lesion this wide lies between the encoded patches."""
    probability_error: float = 0.0
    searched: bool = False
    """Whether a smaller lesion could have changed the answer, and so was searched for."""
    whole_because: str = ""

    def in_words(self) -> str:
        if not self.lesion_mm:
            return self.whole_because and f"It was encoded whole, since {self.whole_because}."
        search = (
            " A smaller one could change this answer, so more patches were searched, though not all." * self.searched
        )
        return (
            f"The encoded patches lie too close for a round lesion of {self.lesion_mm:g} mm or more to fit between."
            f"{search} Unless a smaller one lies unseen, the probabilities are within {self.probability_error:.3f} of "
            "those of all patches, with 95% confidence."
        )
