"""`common` and `backends` are generic names, so a user's own module can shadow Tercet's."""

import sys
from importlib.util import find_spec
from pathlib import Path


def check_package_shadowing() -> None:
    package_root = Path(__file__).resolve().parent.parent
    for name in ("common", "backends"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent.parent != package_root:
            message = (
                f"{spec.origin} hides Tercet's own package {name!r}. "
                "Rename it, or use the `tercet` command, or `python -P -m recipes...` on Python 3.11 and later."
            )
            if sys.argv[0] != "-m":
                raise ImportError(message)
            print(f"error: {message}", file=sys.stderr)
            raise SystemExit(2)
