"""Directories of the repository."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"
