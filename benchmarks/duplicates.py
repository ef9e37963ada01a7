"""Accuracy and speed of the duplicate search, compared with imagehash's pHash and cleanvision.

The thresholds were tuned on the images at even indices, so these benchmarks use only those at odd indices.
"""

import contextlib
import io
import resource
import sys
import time
from itertools import chain, cycle

import cv2
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from pytest_detgate import load_dataset
from pytest_detgate.datasets.duplicates.search import find_leaks
from tests.support import duplicates as synthetic

from .timing import time_process

MAX_PHASH_DISTANCE = 10  # Of 64 bits.
CAMERA_COUNT = 24
FRAMES_PER_CAMERA = 24
ALL_EDITS = synthetic.UNWARPED_EDITS + synthetic.WARPED_EDITS


def search_with_detgate(queries, targets):
    return {(image_index, match_index) for image_index, match_index, _ in find_leaks(queries, targets, None)}


def search_with_phash(queries, targets):
    import imagehash

    query_hashes, target_hashes = (
        np.array([imagehash.phash(JpegImageFile(path)).hash for path in dataset.paths])
        for dataset in (queries, targets)
    )
    distances = (query_hashes[:, None] != target_hashes).sum(axis=(2, 3))
    return {(index, row.argmin()) for index, row in enumerate(distances) if row.min() <= MAX_PHASH_DISTANCE}


def search_with_cleanvision(queries, targets):
    from cleanvision import Imagelab

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        imagelab = Imagelab(filepaths=[*queries.paths, *targets.paths])
        imagelab.find_issues({"exact_duplicates": {}, "near_duplicates": {}}, n_jobs=1)
    query_indices, target_indices = (
        {path: index for index, path in enumerate(dataset.paths)} for dataset in (queries, targets)
    )
    return {
        (query_indices[query_path], target_indices[target_path])
        for group in imagelab.info["exact_duplicates"]["sets"] + imagelab.info["near_duplicates"]["sets"]
        for query_path in query_indices.keys() & group
        for target_path in target_indices.keys() & group
    }


TOOLS = {"detgate": search_with_detgate, "pHash": search_with_phash, "cleanvision": search_with_cleanvision}


def load_held_out_images(options):
    samples = list(load_dataset(options.data, options.split))[1::2]
    return [synthetic.LabeledImage(sample.image(), sample.boxes) for sample in samples]


def benchmark_accuracy(scratch, options, seed=1):
    images, rng = load_held_out_images(options), np.random.default_rng(seed)
    cpu_seconds, image_counts = dict.fromkeys(TOOLS, 0.0), []

    def run_case(title, query_images, target_images, has_duplicates, is_labeled=True):
        """Return a table row. If `has_duplicates`, each query's duplicate is the target at the same index."""
        root = scratch / str(len(image_counts))
        synthetic.write_split(root, "val", query_images, is_labeled)
        data = synthetic.write_split(root, "train", target_images, is_labeled)
        flagged_counts = []
        for name, search in TOOLS.items():
            queries, targets, start = load_dataset(data), load_dataset(data, "train"), time.process_time()
            pairs = search(queries, targets)
            cpu_seconds[name] += time.process_time() - start
            flagged_counts.append(len({query for query, target in pairs if query == target or not has_duplicates}))
        image_counts.append(len(queries) + len(targets))
        return title, len(queries), *flagged_counts

    def apply_edits(originals, edits):
        return (edit(image, rng) for image, edit in zip(originals, cycle(edits)))

    def make_frame_halves(backgrounds):
        cameras = (synthetic.generate_camera_frames(background, rng, FRAMES_PER_CAMERA) for background in backgrounds)
        frames = list(chain.from_iterable(cameras))
        return frames[::2], frames[1::2]

    yield "case", "images", *TOOLS
    for edit in ALL_EDITS:
        yield run_case(f"duplicates: {edit.__name__.replace('_', ' ')}", images, apply_edits(images, [edit]), True)
    backgrounds = [images[index].pixels for index in rng.permutation(len(images))[:CAMERA_COUNT]]
    backgrounds += [np.full((480, 640, 3), level, np.uint8) for level in (8, 90, 200)]
    frames = list(chain.from_iterable(make_frame_halves([backgrounds[0]] * 4)))
    for title, edits in {"unwarped": synthetic.UNWARPED_EDITS, "warped": synthetic.WARPED_EDITS}.items():
        yield run_case(f"duplicates among one camera's frames: {title}", frames, apply_edits(frames, edits), True)
    yield run_case("no duplicates: other images", images[::2], apply_edits(images[1::2] * 6, ALL_EDITS), False)
    halves = make_frame_halves(backgrounds)
    yield run_case("no duplicates: fixed cameras, with labels", *halves, False)
    yield run_case("no duplicates: fixed cameras, without labels", *halves, False, is_labeled=False)
    blank_halves = [synthetic.generate_blank_frames(rng, 50) for _ in range(2)]
    yield run_case("no duplicates: blank and dark frames", *blank_halves, False, is_labeled=False)
    yield "CPU time per image", "", *(f"{1000 * total / sum(image_counts):.0f} ms" for total in cpu_seconds.values())


def benchmark_scale(scratch, options, query_count=5000, target_count=50_000):
    """Time a search in which one query in ten has a duplicate. The images are mosaics, so that all others differ."""
    rng = np.random.default_rng(1)
    images = load_held_out_images(options)
    sources = [cv2.resize(image.pixels, (400, 400), interpolation=cv2.INTER_AREA) for image in images]

    def make_image(seed):
        return synthetic.make_mosaic(sources, np.random.default_rng([1, seed]), 320)

    duplicate_count = query_count // 10
    duplicates = [edit(make_image(seed), rng) for seed, edit in zip(range(duplicate_count), cycle(ALL_EDITS))]
    unrelated = map(make_image, range(query_count, query_count + target_count - duplicate_count))
    synthetic.write_split(scratch, "val", map(make_image, range(query_count)))
    synthetic.write_split(scratch, "train", chain(duplicates, unrelated))
    title = f"{query_count:,} images against {target_count:,}"
    yield title, "wall time", "CPU time", "peak memory", "true positives", "false positives"
    for title, script in [("decoding only", _DECODE_SCRIPT), ("first run", _SEARCH_SCRIPT), ("repeat", _SEARCH_SCRIPT)]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds, stdout = time_process([sys.executable, "-c", _LOAD_SCRIPT + script + _MEMORY_SCRIPT], scratch)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        *counts, peak_kilobytes = stdout.split()
        accuracy = [f"{counts[0]} of {duplicate_count}", counts[1]] if counts else ["", ""]
        yield title, f"{seconds:.0f} s", f"{cpu_seconds:.0f} s", f"{int(peak_kilobytes) / 2**20:.2f} GB", *accuracy


_LOAD_SCRIPT = """
from pathlib import Path
from pytest_detgate import load_dataset
queries, targets = load_dataset("data.yaml"), load_dataset("data.yaml", "train")
"""
_DECODE_SCRIPT = """
from pytest_detgate.utils.concurrency import parallel_map
parallel_map(lambda sample: sample.image().shape, [*queries, *targets])
"""
_SEARCH_SCRIPT = """
from pytest_detgate.datasets.duplicates.search import find_leaks
is_correct = [query == target for query, target, _ in find_leaks(queries, targets, Path("cache"))]
print(sum(is_correct), len(is_correct) - sum(is_correct))
"""
_MEMORY_SCRIPT = """
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
