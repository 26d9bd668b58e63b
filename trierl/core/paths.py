"""Where the scripts and data that ship with the package are."""

from pathlib import Path

BUNDLED_ROOT = Path(__file__).resolve().parents[2]


def bundled(relative_path: str) -> Path:
    return BUNDLED_ROOT / relative_path
