"""Folder names for models and metrics."""

from urllib.parse import quote


def folder_name(name: str) -> str:
    """One part of a path, which no other name shares, whatever slashes and dots the name has."""
    quoted = quote(name, safe="")
    return quoted.replace(".", "%2E") if quoted.startswith(".") else quoted
