"""Whatever a lab does, in any order, the tables say what a plain model of the truth says."""

import shutil
from collections import defaultdict
from contextlib import ExitStack

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from helpers import read_csv
from mil_engine.records.database import index_path
from station import de_identify, serving

CASES, NAMES, SCANS = ("P1", "P2", "P3"), ("HE", "a"), (0, 1, 2, 3, 4, 6)
cases, scans, picks = st.sampled_from(CASES), st.sampled_from(SCANS), st.integers(0, 99)
paths = st.tuples(cases, st.sampled_from(NAMES))


def one_of(things, pick):
    return sorted(things)[pick % len(things)] if things else None


class Truth:
    """A path is a case and a name. The odd scans have a lesion."""

    def __init__(self):
        self.files, self.seen = {}, {}
        self.said, self.withdrawn = defaultdict(dict), set()

    def look(self):
        """A scan that turns up in a new place has moved. One that only vanishes stays in its case."""
        for scan in set(self.files.values()):
            now, before = {path for path, there in self.files.items() if there == scan}, self.seen.get(scan, set())
            cases = {case for case, _ in now}
            self.seen[scan] = now | {path for path in before if path[0] not in cases and now <= before}

    def cases_of(self, scan):
        return {case for case, _ in self.seen[scan]}

    def label(self, scan):
        return [["normal", "tumor"][scan % 2], *self.said[scan].values()][-1]

    def slides(self):
        is_out = {scan: all((scan, case) in self.withdrawn for case in self.cases_of(scan)) for scan in self.seen}
        return {scan: ("" if is_out[scan] else self.label(scan), self.seen[scan]) for scan in self.seen}

    def cases(self):
        found = {}
        for case in {case for scan in self.seen for case in self.cases_of(scan)}:
            counted = {each for each in self.seen if case in self.cases_of(each) and (each, case) not in self.withdrawn}
            is_open = not counted or any(len(set(self.said[scan].values())) > 1 for scan in counted)
            found[case] = "tumor" if "tumor" in map(self.label, counted) else "" if is_open else "normal", counted
        return found


class LabDay(RuleBasedStateMachine):
    def __init__(self, lab, folder):
        super().__init__()
        self.lab, self.folder, self.truth, self.ids = lab, folder, Truth(), {}
        self.running = ExitStack()
        self.start()

    def start(self):
        self.station = self.running.enter_context(serving(self.lab.bundle, self.folder, by_folder=True))

    def teardown(self):
        self.running.close()

    def file(self, path):
        (self.station.slides / path[0]).mkdir(exist_ok=True)
        return self.station.slides / path[0] / f"{path[1]}.svs"

    @initialize(first=st.dictionaries(paths, scans, min_size=2, max_size=3))
    def open_the_lab(self, first):
        for path, scan in first.items():
            self.add_or_overwrite(path, scan)

    @rule(path=paths, scan=scans)
    def add_or_overwrite(self, path, scan):
        shutil.copyfile(self.lab.slide(scan), self.file(path))
        self.truth.files[path] = scan

    @rule(pick=picks, new=paths, is_copy=st.booleans())
    def rename_refile_or_copy(self, pick, new, is_copy):
        if (old := one_of(self.truth.files, pick)) not in (None, new):
            (shutil.copyfile if is_copy else shutil.move)(self.file(old), self.file(new))
            self.truth.files[new] = self.truth.files[old] if is_copy else self.truth.files.pop(old)

    @rule(order=st.permutations(CASES))
    def mix_up_the_folders(self, order):
        self.running.close()  # or it could see a folder under its passing name, or only half of the change
        renamed, slides = dict(zip(CASES, order, strict=True)), self.station.slides
        for folder in [self.file((case, "")).parent.rename(slides / f"was {case}") for case in CASES]:
            folder.rename(slides / renamed[folder.name[4:]])
        self.truth.files = {(renamed[case], name): scan for (case, name), scan in self.truth.files.items()}
        self.start()

    @rule(pick=picks)
    def de_identify(self, pick):
        if path := one_of(self.truth.files, pick):
            de_identify(self.file(path))

    @rule(case=cases)
    def archive(self, case):
        shutil.rmtree(self.folder / "archive", ignore_errors=True)
        self.file((case, "")).parent.rename(self.folder / "archive")
        self.truth.files = {path: scan for path, scan in self.truth.files.items() if path[0] != case}

    @rule(pick=picks, label=st.sampled_from(["normal", "tumor"]), who=st.sampled_from("AB"), settles=st.booleans())
    def review(self, pick, label, who, settles):
        scan = one_of(self.truth.seen, pick)
        self.station.review(self.ids[scan], label, reviewer=who, settles=settles).raise_for_status()
        others = {} if settles else {name: said for name, said in self.truth.said[scan].items() if name != who}
        self.truth.said[scan] = others | {who: label}

    @rule(pick=picks, which=picks)
    def withdraw_or_restore(self, pick, which):
        case = one_of(self.truth.cases_of(scan := one_of(self.truth.seen, pick)), which)
        kind = "restored" if (scan, case) in self.truth.withdrawn else "withdrawn"
        self.station.review(self.ids[scan], kind=kind, case_id=case, note="a reason").raise_for_status()
        self.truth.withdrawn ^= {(scan, case)}

    @rule(loses_index=st.booleans())
    def restart(self, loses_index):
        self.running.close()
        self.compare(*(read_csv(self.station.out / f"{name}.csv") for name in ("results", "cases")))
        if loses_index:
            index_path(self.station.out).unlink()
        self.start()

    def compare(self, results, cases):
        places = {str(self.file((case, name))): (case, name) for case in CASES for name in NAMES}
        found = {
            row["slide_id"]: (
                row["label"],
                {places[path] for path in (row["source"], *row["copies"].split("; ")) if path},
            )
            for row in results
        }
        for scan, path in ((scan, path) for path, scan in self.truth.files.items() if scan not in self.ids):
            self.ids[scan] = next(name for name in found.keys() - self.ids.values() if path in found[name][1])
        assert found == {self.ids[scan]: row for scan, row in self.truth.slides().items()}
        assert {row["case_id"]: (row["label"], row["slide_ids"]) for row in cases} == {
            case: (label, "; ".join(sorted(map(self.ids.get, counted))))
            for case, (label, counted) in self.truth.cases().items()
        }

    @invariant()
    def the_tables_are_true(self):
        self.station.settle()
        self.truth.look()
        self.compare(*(self.station.table(name).values() for name in ("results", "cases")))


def test_the_tables_follow_whatever_a_lab_does(lab, tmp_path_factory):
    day = seed(23)(lambda: LabDay(lab, tmp_path_factory.mktemp("day")))
    limits = {"max_examples": 8, "stateful_step_count": 30, "deadline": None, "database": None}
    run_state_machine_as_test(day, settings=settings(**limits, suppress_health_check=list(HealthCheck)))
