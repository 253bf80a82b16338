"""PyTorch's and lowbit's names for a device."""

import torch


def device_name(device: torch.device) -> str:
    """lowbit's name for a device of PyTorch's, which calls AMD's GPUs `cuda` too."""
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise ValueError(f"a quantized weight cannot be on {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    return f"{'hip' if torch.version.hip else 'cuda'}:{index}"


def torch_device(name: str) -> torch.device:
    """Where the operands of a weight on lowbit's device are. A simulated GPU takes them from the host."""
    kind, _, index = name.partition(":")
    return torch.device("cuda", int(index)) if kind in ("cuda", "hip") else torch.device("cpu")
