"""The library's bounded caches: its plans, its choices, and the parts that plans share."""

import functools
import gc
from typing import Any


def bounded_caches() -> list[Any]:
    """Each is a `functools.lru_cache`."""
    caches = (x for x in gc.get_objects() if type(x) is functools._lru_cache_wrapper)
    return [x for x in caches if "quack_aot" in str(x.__module__) and x.cache_info().maxsize]
