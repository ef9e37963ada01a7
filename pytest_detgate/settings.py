"""The table of settings, from which the flags, the ini keys, their help and the keywords of `evaluate` are derived."""

import math
import os
import re
from ast import literal_eval
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from .errors import DetgateError, format_suggestion
from .structures.geometry import Geometry

BOTH_SOURCES_MESSAGE = "Both a model and predictions are given. Keep only the one that should be evaluated."


def validate_argument[V, T](name: str, validator: Callable[[V], T], value: V) -> T:
    """Return `validator(value)`. If it raises `ValueError("must be ...")`, add `name` and `value` to that."""
    try:
        return validator(value)
    except (ValueError, TypeError) as error:
        raise DetgateError(f"{name} {error}, but got {value!r}.") from None


def validate_number(value: object, low: float, high: float, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"must be {expected}")
    return float(value)


def validate_fraction(value: object) -> float:
    hint = ""
    if isinstance(value, Real) and 2 <= float(value) <= 100:
        hint = f" (write {float(value) / 100:g} for {value}%)"
    return validate_number(value, 0, 1, f"a number from 0 to 1{hint}")


def validate_iou(value: object) -> float:
    return validate_number(value, math.ulp(0), 1, "a number above 0, up to 1")


def validate_integer(value: object, minimum: int = 0) -> int:
    expected = f"an integer, {minimum} or more"
    number = validate_number(value, minimum, 2**53, expected)
    if not number.is_integer():
        raise ValueError(f"must be {expected}")
    return int(number)


def _parse_literal(value: object) -> object:
    """Return the number, list or boolean that the string `value` represents, and otherwise `value`."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except ValueError, SyntaxError:
        return text


def _parse_fraction(value: object) -> float:
    return validate_fraction(_parse_literal(value))


def _parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be a path")
    return Path(value).expanduser()


def _parse_boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def _make_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        if value not in choices:
            raise ValueError(f"must be {', '.join(choices[:-1])} or {choices[-1]}")
        return choices[choices.index(value)]

    return parse_choice


def _split_items(value: object) -> list[object]:
    if isinstance(value, Iterable):
        text = value if isinstance(value, str) else " ".join(map(str, value))
        return [_parse_literal(word) for word in re.findall(r"[^\s,x()\[\]]+", text)]
    return [value]


def _parse_image_size(value: object) -> int | tuple[int, ...]:
    sides = tuple(validate_integer(side, 1) for side in _split_items(value))
    if len(sides) not in (1, 2):
        raise ValueError("must be one side, or height,width")
    return sides[0] if len(sides) == 1 else sides


def _parse_sigmas(value: object) -> tuple[float, ...]:
    expected = "numbers above 0, up to 1, such as 0.05"
    return tuple(validate_number(sigma, 1e-9, 1, expected) for sigma in _split_items(value))


def _parse_assignments(value: Iterable[str]) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    text = value if isinstance(value, str) else "\n".join(value)
    partitions = [line.partition("=") for line in text.splitlines() if line.strip()]
    if not all(key.strip() and item.strip() for key, _, item in partitions):
        raise ValueError('must be lines of "key = value"')
    return [(key.strip(), item.strip()) for key, _, item in partitions]


def _parse_mapping(value: Iterable[str], parse_item: Callable[[object], object]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, item in _parse_assignments(value):
        if mapping.setdefault(key, item) is not item and mapping[key] != item:
            raise ValueError('must be lines of "key = value", with each key once')
    return {key: parse_item(item) for key, item in mapping.items()}


def _parse_class_map(value: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the dataset classes of each model class. Several dataset classes are merged into one."""
    targets: dict[str, list[str]] = {}
    for name, target in _parse_assignments(value):
        targets.setdefault(name, []).extend(map(str, target if isinstance(target, list | tuple) else [target]))
    if not all(targets.values()):
        raise ValueError("must map each model class to at least one dataset class")
    return {name: tuple(dict.fromkeys(names)) for name, names in targets.items()}


def _parse_device(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class SettingSpec(NamedTuple):
    parse: Callable[[Any], object]
    default: object
    help: str
    is_multiline: bool = False

    @property
    def is_path(self) -> bool:
        return self.parse is _parse_path


SETTINGS = {
    "model": SettingSpec(_parse_path, None, "weights: a .pt file, or any export that Ultralytics loads"),
    "predictions": SettingSpec(
        _parse_path, None, "instead of a model: COCO results JSON, or a directory of save_txt files"
    ),
    "data": SettingSpec(_parse_path, None, "a data.yaml, YOLO directory, COCO JSON, VOC directory or CVAT XML"),
    "split": SettingSpec(str, "val", "the split to evaluate on"),
    "images": SettingSpec(_parse_path, None, "the image directory, if the labels do not specify it"),
    "metadata": SettingSpec(_parse_path, None, "a CSV of image metadata, whose first column names the image"),
    "ignored_labels": SettingSpec(
        _make_choice_parser("regions", "objects"), None, "treat crowd and difficult labels as regions or objects"
    ),
    "conf": SettingSpec(_parse_fraction, 0.25, "the confidence threshold: only higher scores count"),
    "class_conf": SettingSpec(
        lambda value: _parse_mapping(value, _parse_fraction),
        {},
        "class = confidence, one per line; other classes use conf",
        is_multiline=True,
    ),
    "match_iou": SettingSpec(lambda value: validate_iou(_parse_literal(value)), 0.5, "the minimum IoU of a match"),
    "imgsz": SettingSpec(_parse_image_size, None, "inference size: one side, or height,width"),
    "nms_iou": SettingSpec(_parse_fraction, None, "the IoU threshold of the model's NMS"),
    "device": SettingSpec(_parse_device, None, "cpu, 0, cuda:1, mps, ..."),
    "predict_args": SettingSpec(
        lambda value: _parse_mapping(value, _parse_literal),
        {},
        "key=value for predict(), one per line",
        is_multiline=True,
    ),
    "class_map": SettingSpec(_parse_class_map, {}, "model name = dataset name, one per line", is_multiline=True),
    "geometry": SettingSpec(_make_choice_parser(*Geometry), None, "box, mask, obb or keypoints"),
    "trust_weights": SettingSpec(_parse_boolean, False, "allow a checkpoint that runs pickled code"),
    "keypoint_sigmas": SettingSpec(_parse_sigmas, None, "one OKS sigma for each keypoint"),
    "engine": SettingSpec(_make_choice_parser("auto", "native", "onnx"), "auto", "auto, native or onnx"),
    "workers": SettingSpec(
        lambda value: validate_integer(_parse_literal(value), 1), None, "the number of images processed in parallel"
    ),
    "scheduler": SettingSpec(str, None, "the address of a Dask scheduler"),
    "cache_dir": SettingSpec(_parse_path, None, "the directory in which detections are cached"),
    "baseline": SettingSpec(_parse_path, "detgate-baseline.json", "a baseline file, or weights to compare with"),
    "base_ref": SettingSpec(str, None, "read the baseline at this git revision, such as origin/main"),
    "table": SettingSpec(
        _make_choice_parser("worst", "all", "none"), "worst", "the per-image table: worst, all or none"
    ),
    "json": SettingSpec(_parse_path, None, "write a JSON report to this path"),
    "html": SettingSpec(_parse_path, None, "write an HTML report to this path"),
    "markdown": SettingSpec(_parse_path, None, "write a Markdown report to this path"),
    "csv": SettingSpec(_parse_path, None, "write the per-image table to this path"),
}

REPORT_FORMATS = ("json", "html", "markdown", "csv")
# These define what a model is, as opposed to how it is run and evaluated.
IDENTITY_SETTINGS = ("predictions", "conf", "class_conf", "imgsz", "nms_iou", "predict_args", "class_map")
MODEL_SETTINGS = (*IDENTITY_SETTINGS, "device", "geometry", "trust_weights", "engine")
PREDICT_ARGUMENT_OF_SETTING = {"imgsz": "imgsz", "nms_iou": "iou", "device": "device"}


class PredictSetting(NamedTuple):
    """A value for the `argument` of Ultralytics' `predict()`, given through the setting `name`."""

    name: str
    argument: str
    value: object

    def format(self, is_own: bool = False) -> str:
        """Format it as a keyword of `Model` if `is_own`, and otherwise as a run-wide setting."""
        prefix = "" if is_own else "detgate_"
        if self.name == "predict_args":
            return f"{self.argument}={self.value} in {prefix}{self.name}"
        return f"{prefix}{self.name}={self.value}"


def parse_setting(name: str, value: object, base_directory: Path | None = None, display_name: str = "") -> object:
    """Parse `value`. A relative path is resolved against `base_directory`, or else the working directory."""
    parsed = validate_argument(display_name or f"detgate_{name}", SETTINGS[name].parse, value)
    if isinstance(parsed, Path):
        return Path(os.path.abspath(base_directory / parsed if base_directory else parsed))
    return parsed


class Settings:
    """A validated value for every entry of `SETTINGS`. It is a plain class, because dataclasses is slow to import."""

    model: Path | None
    predictions: Path | None
    data: Path | None
    split: str
    images: Path | None
    metadata: Path | None
    ignored_labels: str | None
    conf: float
    class_conf: dict[str, float]
    match_iou: float
    imgsz: int | tuple[int, int] | None
    nms_iou: float | None
    device: str | None
    predict_args: dict[str, object]
    class_map: dict[str, tuple[str, ...]]
    geometry: Geometry | None
    trust_weights: bool
    keypoint_sigmas: tuple[float, ...] | None
    engine: str
    workers: int | None
    scheduler: str | None
    cache_dir: Path | None
    baseline: Path
    base_ref: str | None
    table: str
    report_paths: dict[str, Path]  # By format, for the formats that were requested.
    is_conf_default: bool

    def __init__(self, values: Mapping[str, object], base_directory: Path | None = None) -> None:
        if unknown := [name for name in values if name not in SETTINGS]:
            raise DetgateError(f"There is no setting {unknown[0]!r}. {format_suggestion(unknown[0], SETTINGS)}")
        self.report_paths, self.is_conf_default = {}, values.get("conf") is None
        for name, spec in SETTINGS.items():
            value = spec.default if values.get(name) is None else values[name]
            parsed = None if value is None else parse_setting(name, value, base_directory)
            if name not in REPORT_FORMATS:
                setattr(self, name, parsed)
            elif isinstance(parsed, Path):
                self.report_paths[name] = parsed
        if self.model and self.predictions:
            raise DetgateError(BOTH_SOURCES_MESSAGE)

    @property
    def min_conf(self) -> float:
        return min([self.conf, *self.class_conf.values()])

    def replace(self, parsed: Mapping[str, object]) -> Settings:
        copy = object.__new__(Settings)
        vars(copy).update(vars(self), is_conf_default=self.is_conf_default and "conf" not in parsed)
        vars(copy).update(parsed)
        return copy

    def list_predict_settings(self) -> list[PredictSetting]:
        settings = [PredictSetting("predict_args", *item) for item in self.predict_args.items()]
        for name, argument in PREDICT_ARGUMENT_OF_SETTING.items():
            if (value := getattr(self, name)) is not None:
                settings.append(PredictSetting(name, argument, value))
        return settings
