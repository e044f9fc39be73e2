"""Staging directories, in which an output is built before it is renamed to its destination."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cotrain.storage.locks import try_lock
from cotrain.types import UserError

_PREFIX = ".cotrain-staging-"


@contextmanager
def open_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory below `parent` that only its owner can reach, and remove it on exit.

    It is locked while in use, so that the next call can remove it if this process is killed.
    """
    remove_stale_staging_directories(parent)
    with TemporaryDirectory(prefix=_PREFIX, dir=parent) as name, ExitStack() as stack:
        with suppress(UserError):  # a filesystem without locks, where nothing is ever found stale
            if lock := try_lock(Path(name, "lock")):
                stack.callback(lock.release)
        # Created after the lock is taken: a directory without `content` is never found stale.
        (content := Path(name, "content")).mkdir()
        yield content


def remove_stale_staging_directories(parent: Path) -> None:
    """Remove the staging directories in `parent` whose process has ended."""
    for content in parent.glob(f"{_PREFIX}*/content"):
        with suppress(OSError, UserError):  # another user's directory, or a filesystem without locks
            if lock := try_lock(content.with_name("lock")):
                lock.release()
                shutil.rmtree(content.parent)
