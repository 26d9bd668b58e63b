"""Where the scripts and data that ship with the package are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, so that it installs no top-level `eval` or `data`.
BUNDLED_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


def bundled(relative_path: str) -> Path:
    return BUNDLED_ROOT / relative_path
