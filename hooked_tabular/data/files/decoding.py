"""From bytes to UTF-8."""

import re
from itertools import islice

import chardet

from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError

WESTERN = "cp1252"
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
OTHERS = (
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "iso8859-2", "koi8-r"),
    *("cp850", "mac-roman", "cp932", "cp949", "gb18030"),
)
WESTERN_NAME = "Windows-1252"
FAR_LIKELIER = 1.7
WESTERN_SIGNS = "[‘’“”–—…€°±²µ]|m³".encode(WESTERN)
"""Common in tables, and no evidence of any language."""
FOREIGN_WORD = rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]{0,20}"


def decoded(content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text, and a note if its encoding had to be assumed."""
    name = (
        encoding
        or chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=[*UNICODE, WESTERN],
            compat_names=False,
        )["encoding"]
    )
    assumed = encoding is None and name == WESTERN
    if assumed:
        _refuse_other_letters(content)
    try:
        text = content.decode(name or "ascii").removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        text = None
    if text is None or "\0" in text:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(
            f"This is not a workbook, Parquet, or text in {tried} without NUL characters. "
            f"Name any other encoding as in {option('encoding', 'cp1251')}."
        )
    return text, [WESTERN_NAME] if assumed else []


def _refuse_other_letters(content: bytes) -> None:
    """Nearly any bytes pass for Windows-1252, and a table has too few words to prove another."""
    words = list(dict.fromkeys(m[0] for m in islice(re.finditer(FOREIGN_WORD, content), 5000)))
    words = [word for word in words if not re.sub(WESTERN_SIGNS, b"", word).isascii()]
    sample = b" ".join(words)
    if not sample:
        return
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=[WESTERN, *OTHERS], compat_names=False
    )
    western = sample.decode(WESTERN, "replace")
    odds = {guess["encoding"]: guess["confidence"] for guess in guesses if guess["encoding"]}
    alike = [name for name in odds if sample.decode(name, "replace") == western]
    best = max(odds, key=odds.__getitem__, default=WESTERN)
    if odds.get(best, 0) > FAR_LIKELIER * max((odds[name] for name in alike), default=0):
        word = max(words, key=lambda w: w.decode(best, "replace") != w.decode(WESTERN, "replace"))
        raise InputError(
            f"The file's encoding is in doubt. For {word.decode(best, 'replace')!r}, pass "
            f"{option('encoding', best)}; for {word.decode(WESTERN, 'replace')!r}, pass "
            f"{option('encoding', WESTERN)}."
        )
