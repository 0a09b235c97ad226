"""One text, from its cell or its file."""

import re
import unicodedata

from privateset.datasets.encodings import decoded, encoding_of, is_legacy
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_CELL
from privateset.datasets.options import ReadOptions


def checked_text(text: str) -> str:
    """A text as typed, but for outer spaces, line endings, no-break spaces and Unicode composition."""
    text = re.sub(r"\r\n?", "\n", text.strip()).replace("\N{NO-BREAK SPACE}", " ")
    text = unicodedata.normalize("NFC", text)
    if not text:
        raise BadRecordError("The text is empty. Give each record its text.")
    if len(text) > MAX_CELL:
        raise BadRecordError(f"The text has more than {MAX_CELL:,} characters. Shorten it.")
    if "\0" in text:
        raise BadRecordError("The text holds a NUL character (code 0). Remove it.")
    if re.search("[\ud800-\udfff]", text):
        raise BadRecordError("The text is not valid Unicode. Correct it, or name its file's encoding with --encoding.")
    return text


def text_of_file(path: str, place: str, options: ReadOptions, findings: Findings) -> str:
    """One file's text. Its encoding follows from that file alone."""
    try:
        with open(path, "rb") as file:
            content = file.read(4 * MAX_CELL + 4)
        encoding = options.encoding or encoding_of(content, place)
        text = decoded(content, encoding)
    except (OSError, UnicodeError) as error:
        raise BadRecordError(f"The file cannot be read as text ({type(error).__name__}). Replace it.") from None
    if is_legacy(encoding) and not options.encoding:
        findings.notice(f"{{count}} files are not UTF-8, and were read as {encoding}. --encoding overrules that.")
    return text
