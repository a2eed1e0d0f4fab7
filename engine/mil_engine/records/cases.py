"""The answer that stands for a case."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from mil_engine.cohort.grouping import Filing
from mil_engine.core.records import Record
from mil_engine.records.entry import Entry
from mil_engine.records.rule import CaseRule
from mil_engine.scoring.cases import SlideAnswer, decide_case


class Case(Record):
    case_id: str
    label: str | None
    """None if the slides allow no answer."""
    model_label: str | None
    reviewed_by: str
    answer: str
    """In words, such as "2 of 14 slides positive"."""
    reasons: list[str]
    """Why it needs review, if it does."""
    slide_ids: list[str]
    """Without those that were withdrawn."""
    not_scored: int
    probabilities: dict[str, float]
    """The model's."""
    value: float | None = None
    """The mean of its slides' risks or scores."""
    withdrawn: list[str] = []


def _by_model(entry: Entry, classes: list[str]) -> SlideAnswer | None:
    """A result for other classes counts as none."""
    if not ((result := entry.answer) and result.label and list(result.probabilities) == classes):
        return None
    label, chances = classes.index(result.label), np.array([*result.probabilities.values()])
    return SlideAnswer(entry.slide_id, label, chances, result.threshold, result.rule_in_threshold, False)


def _standing(entry: Entry, classes: list[str]) -> SlideAnswer | None:
    standing = entry.standing
    if not standing.verdict:
        return (found := _by_model(entry, classes)) and replace(found, needs_review=standing.needs_review)
    if standing.label not in classes:
        return None
    label, is_doubted = classes.index(standing.label), standing.needs_review and standing.verdict != "disputed"
    return SlideAnswer(entry.slide_id, label, np.eye(len(classes))[label], None, None, is_doubted, True)


def judge_case(case_id: str, entries: Sequence[Entry], missing: Sequence[str], rule: CaseRule) -> Case:
    """`missing` names the slides that a sheet lists, and that were never seen."""
    task, order = rule.task, [*map(rule.task.classes.index, rule.class_order)]
    modelled = {entry.slide_id: _by_model(entry, task.classes) for entry in entries} | dict.fromkeys(missing)
    answers = {entry.slide_id: _standing(entry, task.classes) for entry in entries} | dict.fromkeys(missing)
    uncertain = [entry.slide_id for entry in entries if entry.standing.verdict == "uncertain"]
    unscored = [name for name, answer in answers.items() if not answer and name not in uncertain]
    scored = [*filter(None, answers.values())]
    model = decide_case([*filter(None, modelled.values())], [n for n, a in modelled.items() if not a], task, order)
    case = decide_case(scored, unscored, task, order)
    label, reasons = None if case.label is None else task.classes[case.label], case.reasons
    if unsettled := [entry.slide_id for entry in entries if entry.standing.verdict in ("uncertain", "disputed")]:
        label = label if task.has_negative and case.label else None
        reasons = [f"reviewers have not settled: {', '.join(unsettled)}", *reasons]
    if len({each.answer.model_hash for each in entries if each.answer and not each.standing.verdict}) > 1:
        reasons = ["its slides were scored by different models", *reasons]
    labels, slides = [answer.label for answer in scored], f"{len(answers)} slide{'s' * (len(answers) != 1)}"
    if not scored and not uncertain:
        words = f"0 of {slides} scored"
    else:
        count, kind = (sum(map(bool, labels)), "positive") if task.has_negative else (labels.count(case.label), label)
        disputed = [name for name in unsettled if name not in uncertain]
        rest = {"disputed": disputed, "uncertain": uncertain, "not scored": unscored}
        words = f"{count} of {slides} {kind or 'settled'}" + "".join(f", {len(v)} {k}" for k, v in rest.items() if v)
    values = [e.answer.value for e in entries if modelled[e.slide_id] and e.answer and e.answer.value is not None]
    return Case(
        case_id=case_id,
        label=label,
        model_label=None if model.label is None else task.classes[model.label],
        reviewed_by="; ".join(sorted({name for e in entries for name in e.standing.reviewed_by.split("; ")} - {""})),
        answer=words,
        reasons=reasons if answers else ["all its slides are withdrawn"],
        slide_ids=sorted(answers),
        not_scored=len(unscored),
        value=fmean(values) if values else None,
        probabilities=dict(zip(task.classes, model.probabilities.tolist(), strict=False)),
    )


def _filing_doubts(members: Sequence[tuple[Entry, Filing]]) -> Iterator[str]:
    def is_elsewhere(entry: Entry, own: Filing) -> bool:
        others = (each for each in entry.filings if (each.case, each.folder) != (own.case, own.folder))
        return not all(entry.withdrawal(each.case) for each in others)

    if twice := [entry.slide_id for entry, filing in members if is_elsewhere(entry, filing)]:
        yield f"also filed under another case: {', '.join(twice)}"
    if unseen := [
        e.slide_id for e, filing in members if e.seen_in and filing.case not in e.seen_in and not e.standing.verdict
    ]:
        yield f"in another case when last seen: {', '.join(unseen)}"
    slots = [filing.row or (entry.place.path, entry.place.member, entry.place.name) for entry, filing in members]
    counts = Counter(slots)
    if shared := [entry.slide_id for (entry, _), slot in zip(members, slots, strict=True) if counts[slot] > 1]:
        yield f"several scans of one slide, of which one may be wrong: {', '.join(shared)}"


def _stray_case(entry: Entry, rule: CaseRule) -> Case | None:
    if not entry.result or entry.standing.verdict == "withdrawn":
        return None
    case = judge_case(entry.slide_id, [entry], [], rule)
    return case.model_copy(
        update={
            "label": None,
            "model_label": None,
            "value": None,
            "reasons": ["this slide is of no known case", *case.reasons],
        }
    )


def cases_named(name: str, entries: Sequence[Entry], listed: Sequence[str], rule: CaseRule) -> Iterator[Case]:
    """Those of the slides that are filed under `name`. `listed` is the sheet's spelling of it, and then its rows."""
    filed = [(entry, filing) for entry in entries for filing in entry.filings if filing.case == name]
    best = {filing.row: filing.fit for _, filing in sorted(filed, key=lambda each: each[1].fit)}
    by_folder: dict[str, dict[str, tuple[Entry, Filing]]] = defaultdict(dict, {"": {}} if listed else {})
    for entry, filing in filed:
        if filing.fit == best[filing.row]:
            by_folder[filing.folder][entry.slide_id] = entry, filing
    negative = rule.task.classes[0] if rule.task.has_negative else None
    left = [entry for entry in entries if name in entry.left and negative and entry.standing.label != negative]
    for folder, members in by_folder.items():
        counted = [(entry, filing) for entry, filing in members.values() if not entry.withdrawal(name)]
        case_id = folder if len(by_folder) > 1 else listed[0] if listed else next(iter(members.values()))[1].name
        missing = [row for row in listed[1:] if row not in best]
        case = judge_case(case_id, [entry for entry, _ in counted], missing, rule)
        reasons = [*_filing_doubts(counted), *["another folder has this name"] * (len(by_folder) > 1), *case.reasons]
        label = case.label
        if left and label == negative:
            reasons.append(f"a slide that is not negative has left it: {', '.join(each.slide_id for each in left)}")
            label = label if all(each.cases for each in left) else None
        withdrawn = sorted(members.keys() - case.slide_ids)
        yield case.model_copy(update={"label": label, "reasons": reasons, "withdrawn": withdrawn})
    for entry in (each for each in entries if name not in each.left):
        if not any(entry.slide_id in members for members in by_folder.values()) and (stray := _stray_case(entry, rule)):
            yield stray
