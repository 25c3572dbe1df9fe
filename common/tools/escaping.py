"""Names as plain text in Markdown, LaTeX and spreadsheets, whatever characters they hold."""

import re
import unicodedata

from common.base.console import printable

_LATEX = {
    **{special: f"\\{special}" for special in "#$%&_"},
    **{special: f"{{{special}}}" for special in "[]*"},  # at the start of a row, the `\\` before would take them
    "{": r"\{",
    "}": r"\}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "\t": " ",
    "ß": r"\ss{}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_READ_AS_A_VALUE = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d|(true|false)$", re.I)


def markdown(text: str) -> str:
    # Entities, where parsers disagree on what a backslash does.
    text = re.sub(r"[\\|<>&$~]", lambda found: f"&#{ord(found[0])};", printable(text))
    return re.sub(r"[*_`\[\]]", r"\\\g<0>", text)


def latex(text: str) -> str:
    """ASCII, which any engine takes without a package."""
    text = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # two would join into a dash or a quotation mark


def spreadsheet(text: str) -> str:
    """With an apostrophe before what could be run as a formula, or be taken for a number or a date."""
    text = printable(text)
    return text if not text or (text[0].isalpha() and not _READ_AS_A_VALUE.match(text)) else f"'{text}"


def code_point(character: str) -> str:
    """For one that the font lacks."""
    return f"(U+{ord(character):04X})"


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.title() if character.isupper() else name}$"
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return code_point(character)
