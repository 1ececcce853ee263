"""What all node types share: shapes, layouts and weight specs."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import ClassVar, Literal, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]

ANY_LENGTH = -1


class Layout(Enum):
    """The meaning of a value's axes. Shapes are channels-last and exclude the batch axis."""

    FEATURE_MAP = "feature_map"  # (H, W, C)
    SEQUENCE = "sequence"  # (ANY_LENGTH, C), padded with NaN
    TOKENS = "tokens"  # (T, C)
    TOKEN_IDS = "token_ids"  # (T,), integers
    VECTOR = "vector"  # (C,)

    @property
    def rank(self) -> int:
        return {Layout.FEATURE_MAP: 3, Layout.SEQUENCE: 2, Layout.TOKENS: 2}.get(self, 1)

    @property
    def allows_bf16(self) -> bool:
        """Whether values are bf16 under `--precision bf16`. The other layouts are always float32."""
        return self in (Layout.FEATURE_MAP, Layout.TOKENS)


UNPADDED_LAYOUTS = (Layout.FEATURE_MAP, Layout.TOKENS, Layout.VECTOR)


class WeightSpec(NamedTuple):
    """One weight of a node, initialised as mean + N(0, std²) + U(−bound, bound)."""

    shape: Shape
    role: Literal["kernel", "bias", "statistic", "constant"]
    mean: float = 0.0
    std: float = 0.0
    bound: float = 0.0

    @property
    def trainable(self) -> bool:
        return self.role in ("kernel", "bias")


@dataclass(frozen=True)
class BaseNode:
    """A node accepts `input_layouts`. If `output_layout` is None, its output has the layout of its first input."""

    input_layouts: ClassVar[tuple[Layout, ...]] = UNPADDED_LAYOUTS
    output_layout: ClassVar[Layout | None] = None

    name: str
    inputs: tuple[str, ...]
    _: KW_ONLY

    def infer_output_layout(self, *layouts: Layout) -> Layout:
        """Returns the output layout for the input `layouts`, or raises ValueError if they are invalid."""
        expected = " or ".join(layout.value for layout in self.input_layouts)
        for layout in layouts:
            require(layout in self.input_layouts, f"expected the input layout {expected}, got {layout.value}")
        require(Layout.SEQUENCE not in layouts or len(set(layouts)) == 1, "a sequence combines only with sequences")
        return self.output_layout or layouts[0]

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        """Returns the output shape for the input `shapes`, or raises ValueError if they are invalid."""
        (shape,) = shapes
        return shape

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        """Returns the node's weight specs by name, given the `shape` of its first input."""
        return {}


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
