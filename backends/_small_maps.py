"""Decides when a 2-D convolution on a CPU runs as a 3-D one whose last axis is the batch.

oneDNN vectorizes along the width, and the deep feature maps of small images are only a few pixels wide. The 3-D
convolution gives the same result, fills the SIMD registers, and skips the padding.
"""

import platform

from common.graph.graph import Graph
from common.graph.nodes import Conv

_MAX_OUTPUT_WIDTH = {False: 3, True: 7}  # keyed by whether the feature maps are bf16
_MIN_BATCH_SIZE = 16
_HAS_FAST_CONV3D = platform.machine() == "x86_64"
# On an input smaller than the kernel, oneDNN's bf16 weight gradient reads uninitialized memory.
_MIN_INPUT_SIDE = 3


def should_convolve_across_batch(node: Conv, graph: Graph, batch_size: int, *, bf16: bool) -> bool:
    is_plain_3x3 = (node.kernel, node.padding, node.dilation, node.groups) == ((3, 3), (1, 1), (1, 1), 1)
    input_side, output_width = min(graph.shapes[node.inputs[0]][:2]), graph.shapes[node.name][1]
    is_in_range = input_side >= _MIN_INPUT_SIDE and output_width <= _MAX_OUTPUT_WIDTH[bf16]
    return _HAS_FAST_CONV3D and is_plain_3x3 and is_in_range and batch_size >= _MIN_BATCH_SIZE
