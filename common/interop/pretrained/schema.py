"""Validation of a repository's configuration: a key is implemented, known to be irrelevant, or refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from common.graph.nodes import ActivationFunction
from common.utils.errors import TercetError

ALTERNATIVES = "Choose another model, or train on this one's embeddings, saved as .npz."

_ACTIVATIONS: dict[str, ActivationFunction] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


def _convert_activation(name: Any) -> ActivationFunction:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise ValueError(f"expected one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def collapse_repeats(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


Activation: TypeAlias = Annotated[ActivationFunction, BeforeValidator(_convert_activation)]
# A number, or a list that repeats it, such as the patch size [16, 16].
UniformInt: TypeAlias = Annotated[PositiveInt, BeforeValidator(collapse_repeats)]
Size: TypeAlias = Annotated[
    tuple[PositiveInt, PositiveInt], BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size)
]


class Schema(BaseModel):
    """The keys that a loader implements, with the reference library's defaults.

    Attributes:
        irrelevant_keys: Keys that do not affect the features at inference.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())
    irrelevant_keys: ClassVar[frozenset[str]] = frozenset()


SchemaT = TypeVar("SchemaT", bound=Schema)


def parse_config(schema: type[SchemaT], values: Any, source: str) -> SchemaT:
    """Validates `values`. Raises TercetError that names `source` and the first unsupported key."""
    if not isinstance(values, Mapping):
        raise TercetError(f"{source}: expected an object, got {values!r}.")
    relevant = {
        key: value
        for key, value in values.items()
        if key in schema.model_fields or not (value is None or key.startswith("_") or key in schema.irrelevant_keys)
    }
    try:
        return schema.model_validate(relevant)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            reason = "unknown key; remove it if it does not affect the features"
        else:
            reason = first["msg"].replace("Input should be", "expected").removeprefix("Value error, ")
        raise create_unsupported_error(source, key, values.get(key), reason) from None


def create_unsupported_error(source: str, key: str, value: object, reason: str) -> TercetError:
    return TercetError(f"{source} sets {key}={value!r}, which Tercet does not support: {reason}. {ALTERNATIVES}")


# Metadata, training settings, and the generation defaults that older releases of transformers write to every config.
_TRANSFORMERS_KEYS = """
    architectures model_type transformers_version torch_dtype dtype name_or_path id2label label2id num_labels
    problem_type finetuning_task task_specific_params tokenizer_class prefix return_dict output_hidden_states
    output_attentions torchscript use_bfloat16 tf_legacy_loss tie_word_embeddings tie_encoder_decoder use_cache
    is_encoder_decoder is_decoder add_cross_attention chunk_size_feed_forward attn_implementation
    gradient_checkpointing initializer_range initializer_factor hidden_dropout_prob attention_probs_dropout_prob
    attention_dropout dropout drop_path_rate out_features out_indices stage_names
    bos_token_id eos_token_id pad_token_id sep_token_id max_length min_length do_sample early_stopping num_beams
    num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate
    remove_invalid_values
"""


class TransformersSchema(Schema):
    """The keys that all of transformers' configs share."""

    irrelevant_keys = frozenset(_TRANSFORMERS_KEYS.split())

    num_channels: Literal[3] = 3
    pruned_heads: dict[str, None] | None = None


class TimmSchema(Schema):
    """The `model_args` that all of timm's families share."""

    irrelevant_keys = frozenset({"num_classes", "drop_rate", "drop_path_rate"})

    in_chans: Literal[3] = 3
    act_layer: Activation = "gelu"
    norm_layer: Literal["layernorm"] = "layernorm"


def get_timm_arguments(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the constructor arguments in a timm `config.json`. timm drops those that are null."""
    if not isinstance(model_args := values.get("model_args") or {}, dict):
        raise TercetError(f"{source}: expected an object as model_args, got {model_args!r}.")
    # Older releases record the pooling only at the top level.
    arguments = {"global_pool": values.get("global_pool")} | model_args
    return {key: value for key, value in arguments.items() if value is not None}
