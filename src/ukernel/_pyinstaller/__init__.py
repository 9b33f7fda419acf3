"""PyInstaller finds the hook in this folder through the entry point `pyinstaller40`."""

from pathlib import Path


def hook_folders() -> list[str]:
    """Where PyInstaller should look for hooks."""
    return [str(Path(__file__).parent)]
