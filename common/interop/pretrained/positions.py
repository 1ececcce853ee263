"""Resizes a vision transformer's position embeddings, once, when its input size is chosen."""

from dataclasses import replace

import numpy as np

from common.graph.nodes import Conv, PatchEmbedding
from common.model.model import Model
from common.utils.arrays import Array
from common.utils.errors import TercetError


def interpolate_positions(positions: Array, old: tuple[int, ...], new: tuple[int, ...], *, antialias: bool) -> Array:
    """Resamples (prefix + old rows · old columns, C) to the grid `new`. The prefix tokens' positions are kept.

    This is `torch.nn.functional.interpolate(mode="bicubic", align_corners=False, antialias=antialias)`.
    """
    if old == new:
        return positions
    prefix, patches = np.split(positions, [len(positions) - old[0] * old[1]])
    rows, columns = (_create_bicubic_matrix(*sizes, antialias) for sizes in zip(old, new, strict=True))
    # Without BLAS, the result does not depend on the thread count, so that a resumed run gets the same weights.
    grid = np.einsum("xw,ywc->yxc", columns, np.einsum("yh,hwc->ywc", rows, patches.reshape(*old, -1)))
    return np.concatenate([prefix, grid.reshape(-1, positions.shape[-1])], dtype=np.float32)


def _create_bicubic_matrix(old_size: int, new_size: int, antialias: bool) -> Array:
    """Returns the weights (new_size, old_size) of cubic convolution (Keys, 1981)."""
    scale = old_size / new_size
    centers = (np.arange(new_size)[:, None] + 0.5) * scale - 0.5
    if antialias:  # as in Pillow: the kernel widens with the scale, and is renormalised at the borders
        weights = _evaluate_cubic((np.arange(old_size) - centers) / max(scale, 1), -0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.arange(-2, old_size + 2)  # the border values are repeated
    return np.einsum("nt,to->no", _evaluate_cubic(taps - centers, -0.75), np.eye(old_size)[taps.clip(0, old_size - 1)])


def _evaluate_cubic(offsets: Array, a: float) -> Array:
    x = np.abs(offsets)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4) * (x < 2))


def check_patch_multiple(size: tuple[int, int], patch_size: int, source: str) -> None:
    """Raises TercetError if a side of `size` would leave pixels outside the last patch."""
    for side in size:
        if side % patch_size:
            lower = side - side % patch_size
            nearest = " or ".join(str(option) for option in (lower, lower + patch_size) if option)
            raise TercetError(
                f"--image-size: expected a multiple of {patch_size}, the patch size of {source}, got {side}. "
                f"Use {nearest}."
            )


def resize_model(model: Model, size: tuple[int, int] | None, source: str) -> Model:
    """Returns `model` for images of `size` (height, width), with interpolated positions if it is a transformer.

    Raises:
        TercetError: The weights do not fit `size`.
    """
    graph = model.graph
    embedding = next((node for node in graph.nodes if isinstance(node, PatchEmbedding)), None)
    if embedding is None or size is None or size == graph.input_shape[:2]:
        return model.resize_input(size)
    projection = next(node for node in graph.nodes if isinstance(node, Conv) and node.name in embedding.inputs)
    check_patch_multiple(size, patch_size := projection.stride[0], source)
    name, old_grid = f"{embedding.name}.pos_embed", graph.shapes[projection.name][:2]
    new_grid = (size[0] // patch_size, size[1] // patch_size)
    positions = interpolate_positions(model.weights[name], old_grid, new_grid, antialias=True)
    return replace(model, weights={**model.weights, name: positions}).resize_input(size)
