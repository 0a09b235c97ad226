"""Turning bytes into text, through chardet."""

import chardet

from privateset.system.errors import InputError

# What editors and Excel save. With others allowed, an escape code or a <meta charset> in one text would choose for all.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("cp932", "gb18030", "cp949", "big5hkscs", "mac-roman"),
)
# Below this confidence, chardet has had too few letters to tell one code page from another.
_MIN_CONFIDENCE = 0.05


def is_legacy(encoding: str) -> bool:
    """Whether an encoding is a code page, and not one of Unicode's."""
    return not encoding.lower().startswith("utf")


def encoding_of(content: bytes, name: str) -> str:
    """The encoding of the file `name`. A doubtful guess is refused, unless it reads as Windows-1252 does."""
    guess = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    encoding = guess["encoding"]
    if encoding is None or encoding == "ascii":
        return "utf-8"
    if guess["confidence"] < _MIN_CONFIDENCE and decoded(content, encoding) != decoded(content, "cp1252"):
        raise InputError(
            f"{name} is not UTF-8, and has too few letters to tell its encoding by. Name it, as in --encoding cp1252, "
            "or save the file as UTF-8."
        )
    return encoding


def decoded(content: bytes, encoding: str) -> str:
    """Bytes that the encoding lacks become lone surrogates, which make their own record a bad one."""
    return content.decode(encoding, "surrogateescape").removeprefix("\N{BYTE ORDER MARK}")
