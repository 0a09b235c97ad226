"""The limits on what is read. docs/inputs.md states each of them."""

MAX_IMAGE_PIXELS = 80_000_000
MAX_CELL = 10_000_000
MAX_TABLE_BYTES = 2**31
MAX_COLUMNS = 16_384
MAX_ARRAY_BYTES = 2**37
MAX_ARCHIVE_BYTES = 2**37
MAX_MEMBERS = 2_000_000
