"""Recognises image files by name and by content, and the names of split directories."""

import os
import re

FORMAT_1_IMAGE_SUFFIX = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgnp]m|heic|avif)"
IMAGE_SUFFIX = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgnp]m|hei[cf]|hif|avif|jp[2fx]|j2[ck])"
is_image_name = re.compile(rf"{IMAGE_SUFFIX}\s*$").search

_has_image_signature = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|RIFF....WEBP|P[1-6]\s+[#0-9]"
    rb"|....ftyp(?:hei[cxms]|hev[cx]|m[is]f1|avi[fs])|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
).match
_CAMERA_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".pef")  # TIFF containers whose first image is a thumbnail
SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def has_image_content(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a readable regular file that starts with the signature of an image format."""
    if os.fspath(path).lower().endswith(_CAMERA_RAW_SUFFIXES) or not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return bool(_has_image_signature(file.read(16)))
    except OSError:
        return False


def strip_zero_decimals(identifier: str) -> str:
    """Returns `1526` for `1526.0`, as pandas writes the integers of a column that has gaps."""
    return re.sub(r"^([0-9]+)\.0+$", r"\1", identifier)


def parse_split_name(name: str) -> str:
    """Returns `train`, `val` or `test` for a name such as `Training` or `test_images`, and "" for any other."""
    splits = {SPLIT_BY_WORD[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else ""
