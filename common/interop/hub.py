"""Downloads a model's files from the Hugging Face hub, or finds them in its cache."""

from pathlib import Path

from common.utils.console import log
from common.utils.errors import TercetError

CONFIG_FILENAME = "config.json"
WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")


def download_file(repository: str, *filenames: str) -> Path:
    """Returns the local path of the first of `filenames` that is cached or, failing that, that `repository` has.

    Raises:
        TercetError: The repository is missing, gated or unreachable, or has none of the files.
    """
    import huggingface_hub  # imported lazily: most commands do not need it
    from huggingface_hub.utils import EntryNotFoundError, GatedRepoError  # type: ignore[attr-defined]

    errors: list[Exception] = []
    try:
        # The cache is not revalidated, so runs start immediately, work offline and resume from the same weights.
        for filename in filenames:
            if isinstance(cached_path := huggingface_hub.try_to_load_from_cache(repository, filename), str):
                return Path(cached_path)
        for filename in filenames:
            log.info(f"Downloading {filename} of {repository}.")
            try:
                return Path(huggingface_hub.hf_hub_download(repository, filename))
            except EntryNotFoundError as error:
                errors.append(error)
        raise errors[0]
    except GatedRepoError as error:
        raise TercetError(
            f"{repository} is a gated repository: {_format_reason(error)} Accept its terms at "
            f"https://huggingface.co/{repository}, then set HF_TOKEN or run `hf auth login`."
        ) from error
    except Exception as error:  # the client propagates errors of its HTTP library, which varies by version
        raise TercetError(
            f"{repository}: there is no such file or directory, and the hub did not supply its "
            f"{' or '.join(filenames)}: {_format_reason(error)} "
            "Check the name and the connection, or set --model to a cached repository, a local directory, "
            "or a weights file with --arch."
        ) from error


def _format_reason(error: Exception) -> str:
    """Returns the whole message on one line. The client puts the remedy last."""
    return " ".join(str(error).split())
