"""The digest that names a file's contents, and the key that names anything else."""

import hashlib
import json
from pathlib import Path


def file_digest(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def key_of(*described: object) -> str:
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:20]
