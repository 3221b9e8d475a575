"""What decoders are made of, on the emulator."""

import numpy as np

import fusewright as fw
from tests.gpu.support import EMULATED, scan_kernels
from tests.kernels.test_decoding import CARRY, decoder, decoders, products, steps, writes


def test_blockwise_weights_stay_packed():
    scan_kernels(products(), uses="matmul_by_blocks", examples=10, min_success=8)


def test_caches_and_attention():
    scan_kernels(writes(), examples=10)
    scan_kernels(decoders(), uses="attention", examples=2, min_success=2)


def test_a_stream():
    graph = decoder(sizes=[]).graph
    ours, plain = (
        fw.compile(graph, backend=x).stream(carry=CARRY) for x in (EMULATED, "reference")
    )
    for feed in steps(3, 1, 2):
        np.testing.assert_allclose(ours.run(feed)["y0"], plain.run(feed)["y0"], atol=1e-5)
