"""This module imports the library of a format when a file of that format turns up."""

from importlib import import_module
from typing import Any


def library(module: str, package: str | None = None) -> Any:
    """Import a module, or name the package to install."""
    package = package or module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError:
        raise ValueError(f"it needs {package}, so run `pip install {package}`") from None
