"""Where the model runs, at what precision, and how much it runs at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.anatomy import Anatomy

DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
# Large enough for the full matrix rate, small enough that the allocator reuses its blocks.
_CPU_ROWS = 1024
_MOST_GPU_ROWS = 65_536


def choose_device(wanted: str | None) -> str:
    """CUDA when present, else the CPU. MPS has given wrong results, so it is used only by name."""
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ModelError(f"unknown device {wanted!r}; expected cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ModelError(f"the device {wanted} was asked for, but torch {torch.__version__} sees {count} CUDA GPUs")
    return str(device)


def worker_device(wanted: str | None, worker: int, workers: int) -> str:
    """Give one of several processes its own GPU, or its share of the cores."""
    torch.set_num_threads(max((os.process_cpu_count() or 1) // workers, 1))
    device = choose_device(wanted)
    return f"cuda:{worker % torch.cuda.device_count()}" if device == "cuda" else device


def device_name(model: torch.nn.Module) -> str:
    devices = sorted({parameter.device for parameter in model.parameters()}, key=str)
    return ", ".join(
        f"{each} ({torch.cuda.get_device_name(each)})" if each.type == "cuda" else str(each) for each in devices
    )


def batch_rows(anatomy: Anatomy) -> int:
    if anatomy.device.type != "cuda":
        return _CPU_ROWS
    free, _ = torch.cuda.mem_get_info(anatomy.device)
    # A row holds four cached vectors per layer, for itself and its donor, and a few copies of the widest activation.
    floats = 8 * anatomy.n_layers * anatomy.widths[anatomy.state] + 8 * max(anatomy.widths.values())
    return max(min(free // 2 // (floats * anatomy.dtype.itemsize), _MOST_GPU_ROWS), 1)


@contextmanager
def matmul_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Other code in the process may have switched on TF32 or autocast; neither may leak into a measurement."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = backend.fp32_precision
    backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        backend.fp32_precision = before
