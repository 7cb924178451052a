"""Double precision, which Apple's GPUs lack."""

import torch

_WITHOUT_DOUBLES = {"mps"}
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_DOUBLES else torch.float64


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Doubles are rounded for a device that could not take them."""
    if tensor.dtype in _SINGLE and device.type in _WITHOUT_DOUBLES:
        tensor = tensor.to(_SINGLE[tensor.dtype])
    return tensor.to(device)


def doubles_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """In two steps: from Apple's GPUs, a copy that also widens raises, or silently writes nothing."""
    return tensor.cpu().double()
