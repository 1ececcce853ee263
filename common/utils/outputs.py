"""Overwrite protection: an output file is replaced only if Tercet wrote it and it is unmodified.

The SHA-256 of each output is recorded in a hidden file beside it, so the record moves with the directory. A file
without a record is replaced only if it is empty or has the same content as the new output.
"""

import codecs
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from common.utils.console import log
from common.utils.errors import TercetError
from common.utils.files import write_atomically, write_text


def get_record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.tercet")


def is_unrecorded(path: Path) -> bool:
    """Returns whether `path` is a non-empty file without a record, such as an output of release 0.2."""
    return _has_content(path) and not get_record_path(path).exists()


def is_replaceable(path: Path) -> bool:
    """Returns whether `path` is absent, empty, or an unmodified output."""
    with suppress(OSError):
        return not _has_content(path) or _hash_file(path).encode() in get_record_path(path).read_bytes().split()
    return False


def check_replaceable(path: Path, flag: str) -> None:
    """Raises TercetError, naming `flag`, unless `path` is replaceable. Call it before the work starts."""
    if not is_replaceable(path):
        raise TercetError(f"{_describe_conflict(path)}. Move or delete it, or choose another {flag}.")


def record_output(path: Path) -> None:
    """Records the current content of `path` as an unmodified output."""
    write_text(get_record_path(path), f"{_hash_file(path)}\n")


@contextmanager
def write_output(target: Path, *, strict: bool = False) -> Iterator[Path]:
    """Yields a temporary file path, and renames it to `target` if that is replaceable when the block ends.

    Otherwise `target` is kept, the output is saved as `STEM.new.SUFFIX`, and a warning is logged.

    Raises:
        TercetError: Writing failed, or `target` was kept and `strict` is true.
    """
    destination = target

    def select_destination(temporary_path: Path) -> Path:
        nonlocal destination
        with suppress(FileNotFoundError):
            temporary_path.chmod(target.stat().st_mode & 0o777 | 0o600)
        digest, content_digest = _hash_file(temporary_path), None
        for number in count(1):
            if is_replaceable(destination) and (destination == target or not destination.exists()):
                break
            content_digest = content_digest or _hash_file(temporary_path, skip_bom=True)
            if destination.is_file() and _hash_file(destination, skip_bom=True) == content_digest:
                break
            destination = target.with_name(f"{target.stem}.new{number if number > 1 else ''}{target.suffix}")
        if not destination.is_dir():
            # The old digest stays in the record, so a crash before the rename leaves the old file replaceable.
            old_digests = [_hash_file(destination)] if destination.is_file() else []
            write_text(get_record_path(destination), "\n".join([digest, *old_digests, ""]))
        return destination

    with write_atomically(target, select_destination) as temporary_path:
        yield temporary_path
    if destination != target:
        message = f"{_describe_conflict(target)}, so it is kept. The new output is {destination}."
        if strict:
            raise TercetError(message)
        log.warning(message)


def write_output_text(target: Path, text: str, *, strict: bool = False) -> None:
    with write_output(target, strict=strict) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _describe_conflict(path: Path) -> str:
    if get_record_path(path).exists():
        return f"{path} was modified after Tercet wrote it"
    return f"{path} exists and may hold something other than Tercet's unmodified output"


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _hash_file(path: Path, *, skip_bom: bool = False) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        if skip_bom and file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
