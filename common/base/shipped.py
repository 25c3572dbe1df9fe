"""Where the scripts, examples, recipes and job files lie."""

from pathlib import Path

COMMON = Path(__file__).resolve().parents[1]


def shipped_files() -> Path:
    """Beside `common/` in a checkout or a copy. An installation has them inside it, by pyproject.toml."""
    return installed if (installed := COMMON / "shipped").is_dir() else COMMON.parent
