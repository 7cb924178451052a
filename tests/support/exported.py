"""Running what was exported."""

import torch


def run_onnx(path, **inputs):
    """The graph's outputs by name, from onnxruntime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {about.name: torch.as_tensor(x) for about, x in zip(session.get_outputs(), outputs, strict=True)}
