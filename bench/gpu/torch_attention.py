"""Times PyTorch's attention on the dense cases that gpu_kernel_bench has listed, beside ours."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

SKIPPED = 77
CALLS_IN_A_GRAPH = 16

try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention
except ImportError as error:
    print(f"DID NOT RUN: {sys.executable} has no recent PyTorch ({error}); set PYTHON")
    sys.exit(SKIPPED)

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def seconds_each(call: Callable[[int], object], device: str) -> float:
    """A GPU replays the calls from a graph, as it does ours, so Python's time does not count."""

    def run() -> None:
        for index in range(CALLS_IN_A_GRAPH):
            call(index)

    run()
    replay, wait = run, lambda: None
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay, wait = graph.replay, torch.cuda.synchronize
    replay()
    wait()
    start, replays = time.perf_counter(), 0
    while time.perf_counter() - start < 0.1:
        replay()
        wait()
        replays += 1
    return (time.perf_counter() - start) / replays / CALLS_IN_A_GRAPH


def compare(line: str, device: str) -> bool:
    """Prints one row of the table. Returns whether any back end took the case."""
    *sizes, ours = line.split()
    sequences, rows, keys, heads, group, size, copies = map(int, sizes)
    options = {"dtype": torch.bfloat16, "device": device}
    query = torch.randn(sequences, heads * group, rows, size, **options)
    caches = [torch.randn(2, sequences, heads, keys, size, **options) for _ in range(copies)]

    def attend(index: int) -> object:
        key, value = caches[index % copies]
        return scaled_dot_product_attention(query, key, value, is_causal=rows > 1, enable_gqa=True)

    times: dict[str, float] = {}
    for name, backend in BACKENDS.items():
        try:
            with sdpa_kernel(backend):
                times[name] = seconds_each(attend, device)
        except RuntimeError as error:
            if "kernel" not in str(error) and "backend" not in str(error):
                raise  # Anything but "no available kernel" or "no viable backend".

    case = f"decode {sequences} x {keys} keys" if rows == 1 else f"prefill, rows: {rows}"
    cells = [f"{times[name] * 1e6:.1f}" if name in times else "-" for name in BACKENDS]
    cells.append(f"{min(times.values()) / float(ours):.2f}" if times else "-")
    print(f"  {case:<30}{float(ours) * 1e6:>12.1f}" + "".join(f"{cell:>12}" for cell in cells))
    return bool(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--miniature", action="store_true", help="on the CPU, as a rehearsal")
    arguments = parser.parse_args()
    device = "cpu" if arguments.miniature else "cuda"
    if torch.__version__ < "2.5" or (device == "cuda" and not torch.cuda.is_available()):
        print(f"DID NOT RUN: PyTorch {torch.__version__} is older than 2.5, or sees no GPU")
        return SKIPPED
    warnings.simplefilter("ignore")  # A back end that declines a case says why at length.
    print(f"Microseconds. PyTorch {torch.__version__} reads contiguous keys, and we read pages.")
    print(" " * 32 + "".join(f"{name:>12}" for name in ["Longleaf", *BACKENDS, "best / ours"]))
    taken = [compare(line, device) for line in arguments.cases.read_text().splitlines()]
    return 0 if any(taken) else 1


if __name__ == "__main__":
    sys.exit(main())
