"""Hopper's matmul loops must stay the ones that were timed on an H100."""

import re

import pytest
from support.machine_code import kernels_of

# Instructions in the loops of the kernels that were timed, compiled by the same nvcc.
RING = {  # By rows and chunks.
    **{(8, 1): 54, (8, 2): 69, (8, 4): 101},
    **{(16, 1): 55, (16, 2): 70, (16, 4): 101},
    **{(32, 1): 55, (32, 2): 70, (32, 4): 101},
    **{(64, 1): 55, (64, 2): 70},
}
CODED = {  # By codes and rows, with a scale for each 128 inputs.
    **{("E4m3", 8): 198, ("E4m3", 16): 197, ("E4m3", 32): 210, ("E4m3", 64): 198},
    **{("Int4", 8): 165, ("Int4", 16): 165, ("Int4", 32): 169, ("Int4", 64): 166},
}
# Loops for shorter spans were never timed. These are their counts as they were written.
SHORT_SPANS = {"E4m3": 236, "Int4": 216, "E2m1": 229}
PERSISTENT = {  # By rows and lines.
    **{(128, 256): 65, (128, 224): 64, (128, 192): 63, (128, 128): 61},
    **{(128, 96): 61, (128, 64): 61, (64, 96): 61, (64, 64): 61},
}


@pytest.mark.parametrize(("name", "timed"), [("ring", RING), ("persistent", PERSISTENT)])
def test_each_loop_is_as_it_was_timed(name, timed):
    seen = set()
    for kernel in kernels_of(f"matmul/{name}_sm90.cu").values():
        assert kernel.spills() == 0, kernel.name
        if match := re.search(r"Tile<(\d+), (\d+)", kernel.name):
            tile = int(match[1]), int(match[2])
            (loop,) = kernel.loops()
            assert len(loop) == pytest.approx(timed[tile], rel=0.05), kernel.name
            assert loop.opcodes()["HGMMA"] == (4 * tile[1] if name == "ring" else 4), kernel.name
            assert not kernel.serialised(), kernel.name
            seen.add(tile)
    assert seen == set(timed)


def test_the_loops_that_widen_codes_are_no_longer_than_they_were():
    seen = set()
    for kernel in kernels_of("matmul/ring_sm90.cu").values():
        if match := re.search(r"CodedTile<(\w+)Codes, (\d+), (\w+)", kernel.name):
            codes, rows, short = match[1], int(match[2]), match[3] == "true"
            (loop,) = kernel.loops()
            assert len(loop) <= 1.05 * (SHORT_SPANS[codes] if short else CODED[codes, rows])
            assert (loop.opcodes()["HGMMA"], loop.opcodes()["HMUL2"]) == (8, 32), kernel.name
            assert not kernel.serialised(), kernel.name
            seen.add(codes if short else (codes, rows))
    assert seen == {*CODED, *SHORT_SPANS}
