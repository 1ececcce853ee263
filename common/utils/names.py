"""Names from user data that are safe as archive members and file names on every operating system."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import count

_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|\.(?=\.)|(?<=\.)\.|\A\.\Z')
_is_windows_device = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.IGNORECASE).match
_MAX_BYTES = 240


def create_safe_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to a safe one. They differ even if case is ignored, and safe names are kept where possible."""
    stems = {name: _sanitize_name(name) for name in names}
    safe_names, used_keys = {}, set()
    for name in sorted(stems, key=lambda name: stems[name] != name):
        candidates = (stems[name] if number == 1 else f"{stems[name]}_{number}" for number in count(1))
        safe_names[name] = next(candidate for candidate in candidates if _fold_name(candidate) not in used_keys)
        used_keys.add(_fold_name(safe_names[name]))
    return {name: safe_names[name] for name in stems}


def _sanitize_name(name: str) -> str:
    name = _UNSAFE_CHARACTERS.sub("_", name).encode()[:_MAX_BYTES].decode(errors="ignore")
    return f"_{name}" if not name or _is_windows_device(name) else name


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
