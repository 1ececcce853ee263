"""In-memory upgrades of `model.json`. The file is never rewritten, because a certificate holds its hash."""

from typing import Any


def migrate_description(description: dict[str, Any]) -> dict[str, Any]:
    """Returns the parsed `model.json` of any released format in the current format."""
    if description["format"] == 1:
        description = description | {"format": 2}
        if image := description.get("image"):
            description["image"] = image | {"resize": image["resize"] | {"decoder": "opencv"}}
    return description
