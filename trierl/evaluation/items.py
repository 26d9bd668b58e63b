"""What evaluation gives for a checkpoint."""

from typing import Any

from trierl.rollouts.items import Item as Item

Result = tuple[str, dict[str, Any], list[Item]]  # a name, its summary, and its rows' outcomes
