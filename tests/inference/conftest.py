"""Models and datasets for the inference tests."""

import shutil
from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from pytest_detgate import load_dataset
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.exports import convert_to_openvino

FAMILIES = {"rtdetr": "RTDETR", "world": "YOLOWorld", "yoloe": "YOLOE"}
ONNX_OPTIONS = {"simplify": False, "opset": 18}


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """A memoized function that exports `weights` with Ultralytics, or converts that ONNX export to OpenVINO."""

    @cache
    def export_model(weights=TRAYS_WEIGHTS, format="onnx", **options):
        from ultralytics import YOLO

        if format == "openvino":
            return convert_to_openvino(export_model(weights, **options))
        path = shutil.copyfile(weights, tmp_path_factory.mktemp("export") / weights.name)
        return path.parent / YOLO(path).export(format=format, **(ONNX_OPTIONS if format == "onnx" else {}) | options)

    return export_model


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """A memoized function that builds tiny weights for `config`, with random heads that detect at every score."""

    @cache
    def build_weights(config, channels=3, names=("bolt", "nut", "washer"), **train_args):
        import torch
        import ultralytics
        from ultralytics.nn import tasks

        torch.manual_seed(0)
        layers = tasks.yaml_model_load(config)
        if config.startswith(("yolov3", "yolov9")):
            layers["depth_multiple"] = 0.33
        elif not any(word in config for word in ("rtdetr-", "world", "yoloe", "yolo12")):  # These have fixed widths.
            layers |= {"scale": "n", "scales": {"n": [0.33, 0.125, 1024]}}
        task = "detect" if "rtdetr" in config else tasks.guess_model_task(layers)
        family = next((name for word, name in FAMILIES.items() if word in config), "YOLO")
        network_class = getattr(ultralytics, family).task_map.fget(SimpleNamespace(model=None))[task]["model"]
        network = network_class(layers, ch=channels, nc=len(names), verbose=False)
        if family == "YOLOE":
            network.eval().set_classes(list(names), torch.randn(1, len(names), 512))
        for module in network.eval().modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train().momentum = 1
                module.bias.data.fill_(1)  # SiLU is nearly linear here, so depth does not amplify rounding errors.
                module.weight.data.fill_(0.5)
            elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
                module.bias.data.clamp_(min=-4)
            elif hasattr(module, "logit_scale"):
                module.bias.data.fill_(-4)
        images = np.stack([cv2.resize(sample.image(), (128, 128)) for sample in load_dataset(TRAYS_DATA)[::8]])
        with torch.no_grad():
            network(torch.from_numpy(images).permute(0, 3, 1, 2)[:, [2, 1, 0, 0][:channels]] / 255)
        if task == "pose":
            network.kpt_shape = layers["kpt_shape"]  # As the trainer does.
        network.names = dict(enumerate(names))
        path = tmp_path_factory.mktemp("untrained") / config.replace(".yaml", ".pt")
        torch.save({"model": network.eval(), "train_args": {"imgsz": 128, "task": task, **train_args}}, path)
        return path

    return build_weights


@pytest.fixture(scope="session")
def three_shapes(tmp_path_factory):
    """A dataset of one image, resized to three aspect ratios."""
    root, image = tmp_path_factory.mktemp("shapes"), load_dataset(TRAYS_DATA)[0].image()
    for index, size in enumerate([(320, 256), (100, 300), (200, 200)]):
        write_file(root / f"images/val/{index}.png", cv2.imencode(".png", cv2.resize(image, size))[1].tobytes())
        write_file(root / f"labels/val/{index}.txt", "0 0.5 0.5 0.2 0.2")
    return load_dataset(root)


@pytest.fixture(scope="session")
def six_trays():
    return load_dataset(TRAYS_DATA)[:6]
