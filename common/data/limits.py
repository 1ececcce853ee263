"""Size limits. Larger input is rejected before memory is allocated for it."""

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 1 << 29
MAX_LINE_LENGTH = 16_000_000
MAX_LABELS = 100_000
MAX_CLASS_INDEX = 999_999
MAX_ARRAY_BYTES = 16 << 30
MAX_WORKBOOK_BYTES = 2 << 30  # of XML, uncompressed
