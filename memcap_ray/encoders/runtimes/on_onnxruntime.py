"""A network on ONNX Runtime, in float32 or int8."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from memcap_ray.core.precision import Precision
from memcap_ray.encoders.runtimes.converted import ConvertedRunner, Session

if TYPE_CHECKING:
    import onnx_ir

GRAPH = "graph.onnx"
_FATAL_ONLY = 4


class OnnxRunner(ConvertedRunner):
    runtime, package = "ONNX Runtime", "onnxruntime"
    precision: Precision = "fp32"
    lays_out_convolutions = True
    """Whether to look for quicker layouts of convolutions, which doubles the time that a transformer takes to load."""

    @classmethod
    def save(cls, graph: "onnx_ir.Model", folder: Path) -> None:
        import onnx_ir

        # Weights in a file of their own are mapped, so the unused rows of a vocabulary are never read.
        onnx_ir.save(graph, folder / GRAPH, external_data="weights")

    def open(self, callers: int, threads: int) -> Session:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports its use to Microsoft unless this is set first
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY  # errors are raised anyway
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to others
        if not self.lays_out_convolutions:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        session = onnxruntime.InferenceSession(self.folder / GRAPH, options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        return lambda row: session.run(None, {name: row})


class OnnxInt8Runner(OnnxRunner):
    precision = "int8"
    lays_out_convolutions = False  # int8 is chosen only for a network of linear layers

    @classmethod
    def save(cls, graph: "onnx_ir.Model", folder: Path) -> None:
        from memcap_ray.encoders.runtimes.quantization import quantized

        super().save(quantized(graph), folder)
