"""Only trusted model files run code, and the loaded file is the one that the cache key was computed from."""

import os
import re
import shutil
import sys
import types

import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn import tasks

from pytest_detgate import DetgateError, evaluate, load_dataset
from pytest_detgate.inference.backends.ultralytics import detector as detector_module
from pytest_detgate.inference.model_file import ModelFile
from pytest_detgate.settings import Settings
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.oracles import count_predict_matches, get_per_image_counts
from tests.support.pickles import DirectoryCreator

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def expected_counts():
    return count_predict_matches(TRAYS_WEIGHTS, load_dataset(TRAYS_DATA))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("yolo11n.pt", None, "does not exist, and nothing is ever downloaded"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pt.dvc", b"outs:\n- md5: 1\n", "dvc pull"),
        ("a.pt", b"", "cannot be loaded"),
        ("a.pt", TRAYS_WEIGHTS.read_bytes()[:9999], "cannot be loaded"),
        ("a.onnx", b"nonsense", "cannot be loaded"),
        ("a.bin", b"nonsense", "cannot be loaded"),
        ("yolo11n.yaml", b"nc: 3", "has no weights"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_evaluate_invalid_model_file_names_the_cause(tmp_path, name, content, message):
    if content is not None:
        write_file(tmp_path / name, content)
    with pytest.raises(DetgateError, match=message):
        evaluate(tmp_path / name.removesuffix(".dvc"), TRAYS_DATA)


def test_evaluate_classifier_raises(untrained):
    with pytest.raises(DetgateError, match="classify model, not a detector"):
        evaluate(untrained("yolo11n-cls.yaml"), TRAYS_DATA)


def test_checkpoint_with_pickled_code_runs_only_if_trusted_and_is_not_cached(tmp_path, expected_counts):
    torch.save(
        torch.load(TRAYS_WEIGHTS, weights_only=False) | {"extra": DirectoryCreator(tmp_path / "ran")}, tmp_path / "a.pt"
    )
    with pytest.raises(DetgateError, match="detgate_trust_weights"):
        evaluate(tmp_path / "a.pt", TRAYS_DATA)
    assert not (tmp_path / "ran").exists()
    assert (
        get_per_image_counts(evaluate(tmp_path / "a.pt", TRAYS_DATA, trust_weights=True, cache_dir=tmp_path / "cache"))
        == expected_counts
    )
    assert (tmp_path / "ran").exists()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["best.pt?download=true", "best.pt%20", "best.pt "])
def test_checkpoint_with_characters_after_suffix_runs_no_code(tmp_path, six_trays, name):
    for path in (tmp_path / name, tmp_path / "best.pt"):  # Ultralytics strips whitespace from the path.
        torch.save({"model": DirectoryCreator(tmp_path / "ran")}, path)
    with pytest.raises(DetgateError, match=r"Rename it|detgate_trust_weights"):
        evaluate(tmp_path / name, six_trays)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["best.pt2", "best.PT2.old"])
def test_exported_program_without_trust_raises(tmp_path, six_trays, name):
    with pytest.raises(DetgateError, match=r"is executable code.*detgate_trust_weights"):
        evaluate(write_file(tmp_path / name, b"never opened"), six_trays)


class ConstructorCall:
    """An object that pickles as a call of an allowed class, whose constructor passes `activation` to eval()."""

    def __init__(self, path):
        self.activation = f"__import__('os').makedirs({str(path)!r})"

    def __reduce__(self):
        return tasks.DetectionModel, ({"nc": 1, "activation": self.activation, "backbone": [], "head": []},)


def test_checkpoint_with_constructor_call_runs_no_code(tmp_path, six_trays):
    torch.save({"model": ConstructorCall(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(DetgateError, match="cannot be loaded"):
        evaluate(tmp_path / "a.pt", six_trays)
    assert not (tmp_path / "ran").exists()


def test_checkpoint_with_fused_layers_loads_without_trust(tmp_path, six_trays, expected_counts):
    checkpoint = torch.load(TRAYS_WEIGHTS, weights_only=False)
    torch.save(checkpoint | {"model": checkpoint["model"].float().fuse(verbose=False)}, tmp_path / "fused.pt")
    assert get_per_image_counts(evaluate(tmp_path / "fused.pt", six_trays)) == expected_counts[:6]


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize("trusted", [False, True])
def test_torchscript_without_jit_load_names_torch_version(tmp_path, six_trays, monkeypatch, trusted, as_object):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    path = write_file(tmp_path / "best.torchscript", b"never opened")
    with pytest.raises(DetgateError, match=f"TorchScript, which torch {re.escape(torch.__version__)} cannot load"):
        evaluate(YOLO(path, task="detect") if as_object else path, six_trays, trust_weights=trusted)


def test_torchscript_without_trust_raises(export, tmp_path, six_trays, expected_counts, monkeypatch):
    # As in torch up to 2.15. Later releases keep both functions, but only in private modules.
    monkeypatch.setattr(torch.jit, "trace", torch.jit._trace.trace, raising=False)
    monkeypatch.setattr(torch.jit, "load", torch.jit._serialization.load, raising=False)
    model = export(format="torchscript", imgsz=(256, 320))
    for path in (model, shutil.copy(model, tmp_path / "a.TorchScript.old")):
        with pytest.raises(DetgateError, match="is executable code"):
            evaluate(path, six_trays)
    assert get_per_image_counts(evaluate(model, six_trays, trust_weights=True)) == expected_counts[:6]


@pytest.mark.parametrize("trusted", [False, True])
def test_checkpoint_from_yolov5_repository_raises(tmp_path, six_trays, monkeypatch, trusted):
    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (torch.nn.Module,), {"__module__": "models.yolo"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "models", types.ModuleType("models"))
        patch.setitem(sys.modules, "models.yolo", module)
        torch.save({"model": module.Model()}, tmp_path / "best.pt")
    with pytest.raises(DetgateError, match=r"yolov5 repository.*return a function"):
        evaluate(tmp_path / "best.pt", six_trays, trust_weights=trusted)


@pytest.fixture
def weight_paths(tmp_path):
    """The paths of working weights, and of weights that detect nothing."""
    model = YOLO(TRAYS_WEIGHTS)
    next(model.model.parameters()).data.zero_()
    torch.save({"model": model.model, "train_args": {"imgsz": 320}}, tmp_path / "zeroed.pt")
    return shutil.copyfile(TRAYS_WEIGHTS, tmp_path / "best.pt"), tmp_path / "zeroed.pt"


@pytest.mark.parametrize("step_name", ["use_sandbox", "load_model"])
def test_weights_replaced_after_hashing_raise_and_are_not_cached(
    weight_paths, six_trays, tmp_path, monkeypatch, step_name
):
    (best, zeroed), step = weight_paths, getattr(detector_module, step_name)
    with (
        monkeypatch.context() as patch,
        pytest.raises(DetgateError, match=r"best.pt changed during the evaluation"),
    ):
        patch.setattr(detector_module, step_name, lambda *args: shutil.copyfile(zeroed, best) and step(*args))
        evaluate(best, six_trays, cache_dir=tmp_path / "cache")
    shutil.copyfile(TRAYS_WEIGHTS, best)
    assert evaluate(best, six_trays, cache_dir=tmp_path / "cache").counts().tp > 20


def test_open_backend_with_weights_replaced_after_fingerprint_raises(weight_paths):
    best, zeroed = weight_paths
    detector = detector_module.UltralyticsDetector(ModelFile(best), Settings({}))
    detector.compute_fingerprint()
    shutil.copyfile(zeroed, best)
    with pytest.raises(DetgateError, match="changed during"), detector.open_backend(1, 1):
        pass


def test_stat_signature_after_rewrite_of_equal_size_and_time_changes(tmp_path):
    side_file = write_file(tmp_path / "m_openvino_model/m.bin", b"1234")
    model_file, stat_result = ModelFile(side_file.parent), side_file.stat()
    before = model_file.get_stat_signature()
    assert model_file.get_stat_signature() == before
    os.replace(write_file(tmp_path / "new", b"4321"), side_file)
    os.utime(side_file, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert model_file.get_stat_signature() != before
