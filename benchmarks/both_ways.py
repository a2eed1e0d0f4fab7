"""A slide with its stored features, scored by the engine's shortcut and whole, with no need to encode it again."""

import sys
from dataclasses import dataclass

import numpy as np

from mil_engine import SlideOptions
from mil_engine.backends.ort import OrtHeads
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features
from mil_engine.model.bundle import HEAD, Bundle
from mil_engine.scoring.judge import judge, measure
from mil_engine.scoring.pieces import judge_pieces, piece_doubts
from mil_engine.scoring.pipeline import Section, open_section
from mil_engine.scoring.regions import extent, find_regions
from mil_engine.scoring.shortcut.promise import Promise, usual_lesion_mm
from mil_engine.scoring.shortcut.rounds import FEWEST_PATCHES, Shortcut, Unencoded
from mil_export.heads import export_head
from mil_train.network.checkpoint import Checkpoint


@dataclass(frozen=True)
class Slide:
    name: str
    section: Section | None
    features: np.ndarray
    unencoded: Unencoded


def stored_slides(paths, features, recipe, only=None, fewest=FEWEST_PATCHES):
    """Those that have features in the folders `features`, by default if large enough for the shortcut. Close each."""
    stored = {source.slide_id: source for folder in features for source in find_features(folder)}
    for source in find_slides(paths):
        if only and source.slide_id not in only:
            continue
        if source.slide_id not in stored:
            print(f"{source.slide_id} has no features, and is left out", file=sys.stderr)
            continue
        bag = read_features(stored[source.slide_id], None)
        section = open_section(source.path, recipe, SlideOptions(), Seconds())
        if bag.recipe != recipe or not np.array_equal(bag.layout.coords, section.layout().coords):
            sys.exit(f"{source.slide_id}: its features are of another recipe or another slide")
        if len(bag.features) >= fewest:
            unencoded = Unencoded(section.layout(), section.tissue.appearance, section.stain_depth, section.doubts)
            yield Slide(source.slide_id, section, bag.features, unencoded)


@dataclass(frozen=True)
class Answer:
    label: str
    probabilities: np.ndarray
    reasons: list[str]
    near_threshold: bool
    scores: np.ndarray
    """[N], of the class that the whole slide's heatmap draws."""
    exact: np.ndarray
    promise: Promise
    sizes: dict


class Model:
    def __init__(self, folder):
        self.bundle = Bundle.open(folder)
        self.rules, self.heads = self.bundle.manifest, OrtHeads(self.bundle.file(HEAD))

    def both_ways(self, slide):
        """The answer of `--exhaustive`, and the default one."""
        unencoded, rules, task = slide.unencoded, self.rules, self.rules.task
        layout, whole = unencoded.layout, self.heads.run(slide.features)
        measures = measure(rules, whole, layout, unencoded.stain_depth)
        drawn = rules.calibration.probabilities(measures.logits)[task.has_negative :].argmax()

        def answer(judged, shown, exact, promise, run):
            pieces = judge_pieces(rules, layout, judged.logits, run)
            label, named, quality = judge(
                rules, judged, [*unencoded.doubts, *piece_doubts(rules, judged.logits, pieces)]
            )
            probabilities, scores = np.array([*named.values()]), shown.patch_scores[:, drawn]
            sizes = extent(find_regions(layout, scores, exact)) if task.has_negative and label in task.scored else {}
            is_near = rules.calibration.is_close(probabilities)
            return Answer(label, probabilities, quality.reasons, is_near, scores, exact, promise, sizes)

        everything = np.ones(len(slide.features), bool)
        exhaustive = answer(measures, whole, everything, Promise(), self.heads.holding(slide.features))
        if len(everything) < FEWEST_PATCHES:
            return exhaustive, exhaustive
        short = Shortcut(unencoded, slide.features.__getitem__, self.heads, rules, usual_lesion_mm(task)).run()
        return exhaustive, answer(short.measures, short.shown, short.exact, short.promise, short.parts())


class CheckpointModel(Model):
    """With the heads alone, which spares exporting an encoder."""

    def __init__(self, path):
        checkpoint, graph = Checkpoint.load(path), path.with_suffix(".onnx")
        if not graph.exists():
            export_head(checkpoint.ensemble, checkpoint.about.width, graph)
        self.rules, self.heads = checkpoint.about, OrtHeads(graph)


def print_table(rows):
    """`rows` are dictionaries with the same keys."""
    print(f"\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
