"""A network on OpenVINO, in bf16."""

import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from memcap_ray.encoders.runtimes.converted import ConvertedRunner, Session
from memcap_ray.encoders.runtimes.on_onnxruntime import GRAPH, OnnxRunner

if TYPE_CHECKING:
    import onnx_ir

_MODEL = "model.xml"


def _openvino() -> ModuleType:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or merely importing it sends an event to Google Analytics
    import openvino

    return openvino


class OpenVinoRunner(ConvertedRunner):
    runtime, precision, package = "OpenVINO", "bf16", "openvino"

    @classmethod
    def save(cls, graph: "onnx_ir.Model", folder: Path) -> None:
        openvino = _openvino()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            OnnxRunner.save(graph, Path(scratch))
            openvino.save_model(openvino.Core().read_model(Path(scratch, GRAPH)), folder / _MODEL)

    def open(self, callers: int, threads: int) -> Session:
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "NUM_STREAMS": callers,
            "INFERENCE_NUM_THREADS": callers * threads,
            "ENABLE_CPU_PINNING": False,  # or the workers on one machine would all take its first cores
        }
        model = _openvino().Core().compile_model(self.folder / _MODEL, "CPU", settings)
        return lambda row: list(model.create_infer_request().infer(row).to_tuple())
