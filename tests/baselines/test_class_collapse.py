"""A randomized test: whatever changes in the model, labels, images and settings, a collapsed class fails the run."""

import numpy as np
import pytest

from tests.support.datasets import format_yolo_row, make_box, write_file, write_yolo_dataset

CLASS_NAMES = ["car", "van", "bus", "bike", "minivan"]
SEED_COUNT, CHANGES_PER_SEED = 8, 12


class Simulation:
    """60 images with a long tail of classes. Each object has a true class, a label and a score."""

    def __init__(self, project, rng):
        self.project, self.rng = project, rng
        class_sizes = [40, *rng.integers(3, 14, 3)]
        cells = rng.permutation(60 * 3)[: sum(class_sizes)]
        self.image, self.column = cells // 3, cells % 3
        self.cls = np.repeat(np.arange(4), class_sizes)
        self.baseline_score = np.where(rng.random(len(cells)) < 0.9, rng.uniform(0.3, 1, len(cells)), 0).round(3)
        write_yolo_dataset(project.path / "dataset", {f"{index}.png": [] for index in range(60)}, CLASS_NAMES)
        self.image_contents = [self._get_image_path(index).read_bytes() for index in range(60)]
        project.write_ini("detgate_data = dataset/data.yaml")
        self.reset()

    def reset(self):
        self.score, self.label = self.baseline_score.copy(), self.cls.copy()
        self.conf, self.flags = np.full(4, 0.25), []
        self.reencoded, self.removed = set(), set()

    def apply_random_change(self):
        """Degrade one class, then change the images or labels of some of its lost objects."""
        rng, target_class = self.rng, int(self.rng.integers(4))
        class_rows = np.flatnonzero(self.cls == target_class)
        model_change = rng.integers(4)
        if model_change == 0:
            self.conf[target_class] = round(rng.uniform(0.3, 0.95), 2)
            self.flags.append(f"--detgate-class-conf={CLASS_NAMES[target_class]}={self.conf[target_class]}")
        elif model_change == 1:
            self.conf[:] = round(rng.uniform(0.25, 0.7), 2)
            self.flags.append(f"--detgate-conf={self.conf[0]}")
        else:
            self.score[rng.permutation(class_rows)[: rng.integers(len(class_rows) // 2 + 3)]] = rng.choice([0, 0.1])
        is_lost = (self.baseline_score > 0.25) & (self.score <= self.conf[self.cls])
        for row in rng.permutation(class_rows[is_lost[class_rows]])[: rng.choice([0, 1, 2, 2, 3, 99])]:
            data_change = rng.integers(5)
            if data_change < 2:
                (self.reencoded, self.removed)[data_change].add(self.image[row])
            else:
                self.label[row] = [-1, 0, 4][data_change - 2]

    def run_pytest(self, *flags):
        for index, content in enumerate(self.image_contents):
            label_path = self.project.path / f"dataset/labels/val/{index}.txt"
            rows = np.flatnonzero((self.image == index) & (self.label >= 0))
            write_file(label_path, "".join(format_yolo_row(self.label[row], self._get_box(row)) for row in rows))
            write_file(self._get_image_path(index), content + b"\0" if index in self.reencoded else content)
            if index in self.removed:
                self._get_image_path(index).unlink()
                label_path.unlink()
        detections = [[] for _ in self.image_contents]
        for row in np.flatnonzero(self.score):
            detections[self.image[row]].append((CLASS_NAMES[self.cls[row]], float(self.score[row]), self._get_box(row)))
        self.project.write_detections(detections)
        return self.project.run("-q", "--tb=no", "--no-summary", *self.flags, *flags)

    def has_collapsed(self):
        """Return whether a class collapsed, by its true objects or by its current labels. This is the oracle."""
        is_present = ~np.isin(self.image, list(self.removed))
        decrease = (self.baseline_score > 0.25).astype(int) - (self.score > self.conf[self.cls])
        for cls in range(4):
            is_class, is_labeled = self.cls == cls, is_present & (self.label == cls)
            for population, counted in ((is_class, is_class), (is_labeled, is_labeled & is_class)):
                if decrease[counted].sum() >= 3 and decrease[counted].sum() / population.sum() > 0.3:
                    return True
        return False

    def _get_box(self, row):
        return make_box(int(self.column[row]))

    def _get_image_path(self, index):
        return self.project.path / f"dataset/images/val/{index}.png"


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.slow
def test_no_regression_with_collapsed_class_never_passes(project, seed):
    simulation = Simulation(project, np.random.default_rng(seed))
    project.write_gate("no_regression(alpha=0.05)")
    assert simulation.run_pytest("--detgate-update-baseline").ret == 0
    outcomes = set()
    for _ in range(CHANGES_PER_SEED):
        simulation.reset()
        simulation.apply_random_change()
        has_collapsed, exit_code = simulation.has_collapsed(), simulation.run_pytest().ret
        assert exit_code == 1 if has_collapsed else exit_code in (0, 1)
        outcomes.add((has_collapsed, exit_code))
    assert {(True, 1), (False, 0)} <= outcomes  # Both kinds of run occurred, and not every run failed.
