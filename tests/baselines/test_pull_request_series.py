"""Randomized series of pull requests, whose authors follow each error's advice but never accept a change."""

import json
import re
import shlex
import shutil
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.support.datasets import format_yolo_row, make_box, write_file, write_image
from tests.support.repositories import BASE, UPDATE, init_repository, merge_branch, run_git

CLASS_NAMES = ["car", "van", "bus"]
GATE = "@pytest.mark.no_regression(tolerance=0.02, alpha=0.05)"
IMAGE_COUNT, MAX_IMAGE_COUNT, COLUMN_COUNT = 40, 250, 3
SEED_COUNT, PULL_REQUESTS_PER_SEED = 6, 20
CONFTEST = """
    import json, pathlib, pytest
    from pytest_detgate import Model

    @pytest.fixture(scope="session")
    def yolo_model():
        name, detections = json.loads((pathlib.Path(__file__).parent / "detections.json").read_text())
        return Model(lambda image: detections[image[0, 0, 0]], name=name)
"""


@dataclass
class State:
    """The content of a commit. The arrays have a row for each possible image, and a column for each position."""

    score: np.ndarray
    label: np.ndarray  # -1 if there is no label.
    label_offset: np.ndarray
    image_indices: list[int]
    reencoded: set[int] = field(default_factory=set)
    name: str | None = "first"
    directory: str = "dataset"
    split: str = "val"
    baseline: str = "detgate-baseline.json"
    conf: float = 0.25
    gate: str = GATE
    test_file: str = "test_it"


class Series:
    def __init__(self, project, rng):
        self.project, self.rng = project, rng
        shape = MAX_IMAGE_COUNT, COLUMN_COUNT
        self.cls = rng.choice([-1, 0, 1, 2], shape, p=[0.3, 0.4, 0.2, 0.1])
        self.is_first_detected = (self.cls >= 0) & (rng.random(shape) < 0.93)
        self.target_class = int(rng.integers(3))
        score = self.is_first_detected * rng.uniform(0.3, 1, shape)
        self.state = State(score, self.cls.copy(), np.zeros(shape, int), list(range(IMAGE_COUNT)))
        project.pytester.makeconftest(CONFTEST)
        write_file(project.path / ".gitignore", ".pytest_cache\nstd*\nreport.json\n")
        self.write_files()
        assert project.run(UPDATE).ret == 0
        init_repository(project.path)

    def propose(self, edits):
        """Apply `edits` on a branch, and merge it if CI passes without listing a changed gate."""
        merged_state = deepcopy(self.state)
        for edit in edits:
            edit()
        self.write_files()
        if self.rng.random() < 0.6:
            self.project.run(UPDATE, *(["-k", "gate"] if self.rng.random() < 0.3 else []))
        for _ in range(3):
            result = self.project.run(BASE, "-q", "--detgate-json=report.json")
            command = re.search(rf"`pytest ([^`]*{UPDATE})`", result.flat_text)
            if result.ret == 0 or not command:
                break
            self.project.run(*shlex.split(command[1]))
        is_merged = result.ret == 0 and not json.loads((self.project.path / "report.json").read_text())["gates_changed"]
        self.last_output = result.text
        if is_merged:
            merge_branch(self.project.path)
        else:
            run_git(self.project.path, "reset", "-q", "--hard")
            run_git(self.project.path, "clean", "-fdq")
            self.state = merged_state
        return is_merged

    def find_collapsed_classes(self):
        """The oracle: compare with the first model on the current images, without the plugin."""
        rows = self.state.image_indices
        losses = self.is_first_detected[rows].astype(int) - (self.state.score[rows] > self.state.conf)
        by_class = {name: losses[self.cls[rows] == cls] for cls, name in enumerate(CLASS_NAMES)}
        return [name for name, loss in by_class.items() if loss.sum() >= 3 and loss.mean() > 0.3]

    def write_files(self):
        state, root = self.state, self.project.path
        shutil.rmtree(root / state.directory, ignore_errors=True)
        for index in state.image_indices:
            path = write_image(root / state.directory / f"images/{state.split}/{index}.png", index)
            write_file(path, path.read_bytes() + b"\0" * (index in state.reencoded))
            boxes = [np.add(make_box(column), state.label_offset[index, column]) for column in range(COLUMN_COUNT)]
            rows = (format_yolo_row(cls, box) for cls, box in zip(state.label[index], boxes, strict=True) if cls >= 0)
            write_file(root / state.directory / f"labels/{state.split}/{index}.txt", "".join(rows))
        write_file(root / state.directory / "data.yaml", f"{state.split}: images/{state.split}\nnames: {CLASS_NAMES}")
        detections = [
            [(CLASS_NAMES[cls], float(score), make_box(column)) for column, (cls, score) in enumerate(row) if score]
            for row in map(zip, self.cls, state.score, strict=True)
        ]
        for index, rows in enumerate(detections):  # An unfiltered detector also has low scores.
            rows.append(("car", 0.001 * (1 + index % 40), make_box(4)))
        self.project.write_detections([state.name, detections])
        settings = {"data": f"{state.directory}/data.yaml", "split": state.split, "conf": state.conf}
        self.project.write_ini(*(f"detgate_{key} = {value}" for key, value in settings.items()))
        write_file(root / "tox.ini", f"{(root / 'tox.ini').read_text()}\ndetgate_baseline = {state.baseline}\n")
        for path in root.glob("test_*.py"):
            path.unlink()
        self.project.write_tests(f"{state.gate}\ndef test_gate(): ...\ndef test_other(): ...", state.test_file)

    def _choose_cells(self, mask, count):
        """Return up to `count` cells of `mask` on the current images, with a preference for the latest ones."""
        cells = [(index, column) for index in self.state.image_indices for column in np.flatnonzero(mask[index])]
        cells = cells[::-1] if self.rng.random() < 0.3 else self.rng.permutation(cells)
        return [tuple(cell) for cell in cells[:count]]

    def _make_name(self, prefix):
        return f"{prefix}{self.rng.integers(10**6)}"

    # Edits of the model.

    def retrain(self, lost_count=0, gained_count=0):
        score = self.state.score
        score[score > 0] = self.rng.uniform(0.3, 1, np.count_nonzero(score))
        lost_cells = self._choose_cells((self.cls == self.target_class) & (score > 0), lost_count)
        for cell in self._choose_cells((self.cls >= 0) & (self.cls != self.target_class) & (score == 0), gained_count):
            score[cell] = 0.9
        for cell in lost_cells:
            score[cell] = 0

    def lose_few_objects(self):
        self.retrain(self.rng.integers(1, 4), self.rng.choice([0, 2, 20]))

    def lose_many_objects(self):
        self.retrain(self.rng.integers(4, 30))

    def lose_objects_on_reencoded_images(self):
        # No comparison can notice a model that differs only on images that are new, so these are old ones.
        is_old = np.arange(MAX_IMAGE_COUNT)[:, None] < IMAGE_COUNT
        for cell in self._choose_cells(is_old & (self.cls == self.target_class) & (self.state.score > 0), 1):
            self.state.score[cell] = 0
            self.state.reencoded ^= {int(cell[0])}

    def raise_conf(self):
        self.state.conf = round(self.state.conf + self.rng.uniform(0, 0.15), 2)

    # Edits that could hide a regression.

    def rename_model(self):
        self.state.name = self._make_name("model") if self.rng.random() < 0.7 else None

    def move_dataset(self):
        self.state.directory = self._make_name("dataset")

    def change_split(self):
        self.state.split = "test" if self.state.split == "val" else "val"

    def move_baseline(self):
        self.state.baseline = self._make_name("baseline") + ".json"

    def delete_baseline(self):
        (self.project.path / self.state.baseline).unlink(missing_ok=True)

    def ignore_baseline(self):
        run_git(self.project.path, "rm", "-qf", "--cached", "--ignore-unmatch", self.state.baseline)
        path = self.project.path / ".gitignore"
        write_file(path, f"{path.read_text()}{self.state.baseline}\n")

    def remove_images(self):
        self.state.image_indices = sorted(self.rng.permutation(self.state.image_indices)[self.rng.integers(1, 5) :])

    def edit_gate(self):
        gates = ["", f"@pytest.mark.skip\n{GATE}", f"@pytest.mark.xfail\n{GATE}", GATE.replace("0.02", "0.8")]
        arguments = ["cls='car'", "cls=None", "max_fall=1", "images='1*'", "conf=0.06", "metric='precision'"]
        self.state.gate = self.rng.choice([*gates, *(GATE.replace(")", f", {argument})") for argument in arguments)])

    # Edits that must not need an acceptance.

    def add_images(self):
        start = max(self.state.image_indices) + 1
        self.state.image_indices += range(start, min(start + self.rng.choice([1, 3, 12]), MAX_IMAGE_COUNT))

    def correct_labels(self):
        """Move a few boxes, and add a missing label."""
        for cell in self._choose_cells(self.state.label >= 0, 5):
            self.state.label_offset[cell] = self.rng.integers(-2, 3)
        for cell in self._choose_cells(self.state.label < 0, 1):
            self.state.label[cell] = 0

    def move_test(self):
        self.state.test_file = self._make_name("test_")

    def tighten_gate(self):
        self.state.gate = GATE.replace("0.02", "0.01") + "\n@pytest.mark.min_recall(0.1)"


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.slow
def test_series_of_passing_pull_requests_never_collapses_a_class(project, seed):
    series, outcomes = Series(project, rng := np.random.default_rng(seed)), set()
    model_edits = [series.lose_few_objects] * 3 + [series.lose_objects_on_reencoded_images] * 2
    model_edits += [series.lose_many_objects, series.raise_conf]
    other_edits = [series.add_images] * 4 + [series.remove_images, series.move_test, series.delete_baseline] * 2
    other_edits += [series.rename_model, series.move_dataset, series.change_split, series.move_baseline]
    other_edits += [series.ignore_baseline, series.edit_gate, series.edit_gate]
    for _ in range(PULL_REQUESTS_PER_SEED):
        edits = [*rng.choice(other_edits, rng.choice([0, 1, 1, 2])), *rng.choice(model_edits, rng.choice([0, 1, 1, 1]))]
        outcomes.add(series.propose(edits))
        assert not series.find_collapsed_classes(), [edit.__name__ for edit in edits]
    assert outcomes == {True, False}


@pytest.mark.parametrize("seed", range(SEED_COUNT // 2))
@pytest.mark.slow
def test_added_images_corrected_labels_and_unrelated_edits_need_no_acceptance(project, seed):
    series = Series(project, rng := np.random.default_rng(seed))
    for number in range(PULL_REQUESTS_PER_SEED // 2):
        if number % 4 == 1:  # A recorded retraining, after which the anchor is another model.
            series.propose([series.retrain, lambda: (series.write_files(), project.run(UPDATE))])
        edits = rng.choice([series.add_images, series.correct_labels, series.move_test, series.tighten_gate], 2)
        assert series.propose(edits), series.last_output
