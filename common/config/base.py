"""The base class of every config section, and shared field types."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

# Absolute, so that a stored config reproduces its run from any working directory.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
PositiveFloat = Annotated[float, Field(gt=0)]


class BaseConfig(BaseModel):
    """An immutable config section that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )
