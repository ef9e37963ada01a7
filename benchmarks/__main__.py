"""Print the tables of docs/speed.md. The tools that they compare with are measured in the same run."""

import argparse
import compileall
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from . import duplicates, inference, label_faults, noise, overhead, scoring

ROOT = Path(__file__).parents[1]
EXAMPLE_DIRECTORY = ROOT / "example_project"
# Each function takes a scratch directory and the options, and yields the heading and then the rows of a table.
SECTIONS = {
    "inference": inference.benchmark_first_and_repeat,
    "tasks": inference.benchmark_tasks,
    "conditions": inference.benchmark_conditions,
    "scoring": scoring.benchmark_boxes,
    "shapes": scoring.benchmark_masks_and_keypoints,
    "scale": scoring.benchmark_scale,
    "overhead": overhead.benchmark_plugin,
    "baseline": overhead.benchmark_baseline,
    "html": overhead.benchmark_html,
    "significance": noise.benchmark_cost,
    "noise": noise.benchmark_simulation,
    "anchor": noise.benchmark_anchor,
    "retrains": noise.benchmark_retrains,
    "duplicates": duplicates.benchmark_accuracy,
    "label-faults": label_faults.benchmark_injected_faults,
    "duplicates-scale": duplicates.benchmark_scale,  # It writes 55,000 images, so it runs only if it is named.
}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all but the last)")
    parser.add_argument("--weights", type=Path, default=EXAMPLE_DIRECTORY / "weights/trays.pt")
    parser.add_argument("--data", type=Path, default=EXAMPLE_DIRECTORY / "dataset/data.yaml", help="the source images")
    parser.add_argument("--split", default="val")
    parser.add_argument("--only", default="", help="run only the inference and tasks cases whose name contains this")
    parser.add_argument("--markers-only", action="store_true", help="time inference only through the markers")
    parser.add_argument("--rounds", type=int, default=1, help="timings of each model run; the minimum is reported")
    parser.add_argument("--retrains", type=Path, help="a directory with the same model trained with other seeds")
    return parser.parse_args()


def main():
    options = parse_options()
    compileall.compile_dir(ROOT / "pytest_detgate", quiet=1)  # pip does the same on installation.
    packages = ("ultralytics", "torch", "onnxruntime", "hotcoco", "numpy")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}")
    for section in options.sections or list(SECTIONS)[:-1]:
        with tempfile.TemporaryDirectory() as scratch_directory:
            print(f"\n## {section}\n")
            for index, row in enumerate(SECTIONS[section](Path(scratch_directory), options)):
                print(f"| {' | '.join(map(str, row))} |", flush=True)
                if index == 0:
                    print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
