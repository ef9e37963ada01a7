import shutil

from pytest_detgate.inference.model_file import ModelFile
from tests.support.datasets import write_file


def test_content_hash_modified_sidecar_file_changes(export, tmp_path):
    import onnx

    onnx.save(onnx.load(export(dynamic=True)), tmp_path / "m.onnx", save_as_external_data=True, location="tensors")
    directory = shutil.copytree(export(format="openvino", imgsz=(256, 320)), tmp_path / "m_openvino_model")
    for model, sidecar in ((tmp_path / "m.onnx", tmp_path / "tensors"), (directory, directory / "metadata.yaml")):
        original_hash = ModelFile(model).compute_content_hash()
        write_file(sidecar, b"#" + sidecar.read_bytes()[1:])
        assert ModelFile(model).compute_content_hash() != original_hash
