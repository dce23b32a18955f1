"""The digest that names a file's contents."""

import hashlib
from pathlib import Path


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
