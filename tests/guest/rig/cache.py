"""Keeps what is slow to build outside the checkout, safely when several runs start at once."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from .host import RigError, note

CACHE_VARIABLE = "BAREVERBS_GUEST_CACHE"


def folder() -> Path:
    if named := os.environ.get(CACHE_VARIABLE):
        return Path(named).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "bareverbs/guest").absolute()


def cached(name: str, recipe: object, build: Callable[[Path, Path], None]) -> Path:
    """The tree that `build(tree, scratch)` makes, built once for each value of `recipe`."""
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    tree = folder() / f"{name}-{digest}"
    if tree.exists():
        return tree
    try:
        folder().mkdir(parents=True, exist_ok=True)
        lock = (folder() / f"{name}.lock").open("w")
    except OSError as error:
        raise RigError(f"cannot write the cache: {error}; set {CACHE_VARIABLE}") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            note(f"setting up {tree}, which happens once")
            scratch = folder() / f"{name}.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                (scratch / "tree").mkdir(parents=True)
                build(scratch / "tree", scratch)
                (scratch / "tree").rename(tree)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return tree
