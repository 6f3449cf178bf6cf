"""Running a frozen network on torch, ONNX Runtime or OpenVINO, whichever suits the machine."""
