"""Embeds texts with SigLIP's text tower, for comparison with the image features of the same repository."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.interop import hub
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import create_unsupported_error
from common.interop.pretrained.siglip import load_text_tower
from common.runtime.inference import create_predictor, get_inference_batch_size
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array
from common.utils.errors import TercetError

_PUNCTUATION = str.maketrans("▁", " ", string.punctuation)
_TOKENIZER_SETTINGS = {"tokenizer_class": "SiglipTokenizer", "eos_token": "</s>", "pad_token": "</s>"}


@dataclass(frozen=True)
class TextEmbeddings:
    """The logit of an image and text i is `logit_scale · (unit image features @ embeddings[i]) + logit_bias`.

    Attributes:
        embeddings: float32 (texts, features), with rows of unit length.
        logit_scale: The factor itself, not its logarithm.
    """

    embeddings: Array
    logit_scale: float
    logit_bias: float


def has_text_tower(name: str) -> bool:
    """Returns whether the hub name or local hub directory `name` is a SigLIP model with both towers."""
    repository = Repository(name)
    if repository.lacks_files(hub.CONFIG_FILENAME):
        return False
    return repository.read_json(hub.CONFIG_FILENAME).get("model_type") == "siglip"


def encode_texts(name: str, texts: Sequence[str], backend: Backend, runtime: Runtime) -> TextEmbeddings:
    """Embeds one or more `texts` with the hub name or local hub directory `name`.

    The tower is loaded on each call, so pass all texts at once. See `tokenize_texts` for their normalisation.

    Raises:
        TercetError: The model has no text tower, or is unsupported.
    """
    if not has_text_tower(name):
        raise TercetError(f"{name}: expected a model with a text tower, such as google/siglip-base-patch16-224.")
    repository = Repository(name)
    tower = load_text_tower(repository, repository.read_json(hub.CONFIG_FILENAME))
    token_ids = tokenize_texts(repository, texts, tower.graph.input_shape[0])
    if token_ids.max() >= (vocabulary_size := len(tower.weights["embed.weight"])):
        raise TercetError(f"{name}: expected token ids below vocab_size={vocabulary_size}, got {token_ids.max()}.")
    predict = create_predictor(backend, tower.graph, tower.weights, runtime)
    batch_size = get_inference_batch_size(tower.graph, runtime)
    batches = np.split(token_ids, range(batch_size, len(token_ids), batch_size))
    embeddings = np.concatenate([predict(batch)[tower.graph.outputs[0]] for batch in batches])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return TextEmbeddings(embeddings, math.exp(tower.log_scale), tower.bias)


def tokenize_texts(repository: Repository, texts: Sequence[str], token_count: int) -> Array:
    """Returns int32 ids (texts, token_count), truncated, and ended and padded with `</s>`.

    As in SigLIP's training, texts are lower-cased and lose their ASCII punctuation: `desk_lamp` becomes `desklamp`.
    """
    import sentencepiece  # imported lazily: only class names need it

    settings = repository.read_json("tokenizer_config.json")
    for key, expected in _TOKENIZER_SETTINGS.items():
        if (value := settings.get(key, expected)) != expected:
            source = f"{repository.name}: tokenizer_config.json"
            raise create_unsupported_error(source, key, value, f"expected {expected!r}")
    path = repository.find_file("spiece.model")
    try:
        tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise TercetError(f"{path}: expected a SentencePiece model: {error}") from error
    token_ids = np.full((len(texts), token_count), tokenizer.piece_to_id("</s>"), np.int32)
    for row, text in zip(token_ids, texts, strict=True):
        words = (text.lower() if settings.get("do_lower_case", True) else text).translate(_PUNCTUATION).split()
        ids = tokenizer.encode(" ".join(words))[: token_count - 1]
        row[: len(ids)] = ids
    return token_ids
