"""Control of the garbage collector, which would repeatedly scan the objects that parsers and imports create."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exclude the objects of a large import from all later collections, such as pytest's and the one at exit."""
    gc.collect()
    with pause_garbage_collection():
        yield
        gc.freeze()
