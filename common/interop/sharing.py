"""Copies a model without the run's paths, item names and thumbnails."""

import json
import shutil
from pathlib import Path

from common.certification.certificate import CERTIFICATE_FILE
from common.certification.score_selection import SCORE_SELECTIONS_FILE
from common.interop.export import check_export_target
from common.model.run_files import MODEL_DESCRIPTION_FILE, SEEN_FILE, WEIGHTS_FILE
from common.utils.files import read_bytes, write_atomically, write_json

# An allow-list, so that a new run file is private by default. SEEN_FILE lets `certify` refuse training rows.
# SIGNATURES_FILE stays private, because a signature can be inverted to a 10×10 thumbnail.
_SHARED_FILES = (MODEL_DESCRIPTION_FILE, WEIGHTS_FILE, SEEN_FILE, SCORE_SELECTIONS_FILE)


def copy_model_files(source: Path, target: Path) -> None:
    """Copies the files byte for byte, so the certificate stays valid. Raises TercetError if `target` is not empty."""
    check_export_target(target)
    with write_atomically(target) as temporary_path:
        temporary_path.mkdir()
        for name in _SHARED_FILES:
            if (source / name).exists():
                shutil.copyfile(source / name, temporary_path / name)
        if (source / CERTIFICATE_FILE).exists():
            certificate = json.loads(read_bytes(source / CERTIFICATE_FILE))
            write_json(temporary_path / CERTIFICATE_FILE, certificate | {"data": "private data"})
