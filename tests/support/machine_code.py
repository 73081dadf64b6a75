"""The machine code that the build made of the CUDA sources."""

import functools
import re

import pytest

from support.paths import BUILD
from tools import sass

# Another version of nvcc schedules the same source differently.
COUNTED_WITH = "13.0"


@functools.cache
def kernels_of(source):
    """The sm_90a kernels of a file in kernels/cuda, by name."""
    if "LONGLEAF_CUDA:BOOL=ON" not in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("DID NOT RUN: the build has no CUDA")
    settings = max(BUILD.glob("CMakeFiles/*/CMakeCUDACompiler.cmake")).read_text()
    version = re.search(r'CMAKE_CUDA_COMPILER_VERSION "(\d+\.\d+)', settings)[1]
    if version != COUNTED_WITH:
        pytest.skip(f"DID NOT RUN: the loops were counted with nvcc {COUNTED_WITH}, not {version}")
    if sass.find_cuobjdump() is None:
        pytest.skip("DID NOT RUN: cuobjdump is not on PATH")
    (built,) = BUILD.glob(f"kernels/cuda/CMakeFiles/*.dir/{source}.o")
    return {kernel.name: kernel for kernel in sass.read_kernels(built)}
