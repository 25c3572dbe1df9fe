"""The files of a report, and telling them from files that it must not overwrite."""

from collections.abc import Iterable
from pathlib import Path

from common.base.errors import UserError, first_few

TABLES, FIGURES = (".csv", ".md", ".tex"), (".png", ".pdf")
MARK = "Written by common.tools.report"
NOTICE = f"{MARK}, which overwrites this file as long as this line is its first."


def require_replaceable(files: Iterable[Path]) -> None:
    if others := [file for file in files if file.exists() and not _is_a_reports(file)]:
        raise UserError(
            f"The report would overwrite {first_few(others)}, which no report wrote. "
            "Choose another --out, or move that away."
        )


def _is_a_reports(file: Path) -> bool:
    content = file.read_bytes()
    if not content:
        return True
    if file.suffix == ".csv":
        return content.removeprefix(b"\xef\xbb\xbf").startswith(b"run,metric,epochs,best,last,")
    if file.suffix in TABLES:
        return MARK.encode() in content.partition(b"\n")[0]
    if file.suffix == ".pdf":  # pdfTeX copies the mark of a figure into the paper that includes it
        return MARK.encode() in content and b"/PTEX" not in content
    table = file.with_suffix(".csv")  # an older report's picture has no mark
    return MARK.encode() in content or (b"Matplotlib" in content and table.is_file() and _is_a_reports(table))
