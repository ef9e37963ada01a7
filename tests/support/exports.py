"""Model exports for tests and benchmarks."""

import ast
from pathlib import Path

import yaml

from tests.support.datasets import write_file


def convert_to_openvino(onnx_path):
    """Write an Ultralytics OpenVINO export beside `onnx_path`. Ultralytics' own converter needs `torch.jit.trace`."""
    import onnx
    import openvino

    onnx_path = Path(onnx_path)
    directory = onnx_path.with_name(f"{onnx_path.stem}_openvino_model")
    metadata = {entry.key: entry.value for entry in onnx.load(onnx_path).metadata_props}
    metadata |= {key: ast.literal_eval(metadata[key]) for key in ("imgsz", "names", "args", "batch", "stride")}
    write_file(directory / "metadata.yaml", yaml.safe_dump(metadata))
    openvino.save_model(openvino.convert_model(onnx_path), directory / f"{onnx_path.stem}.xml", compress_to_fp16=False)
    return directory
