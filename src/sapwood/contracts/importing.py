"""Importing large modules without searching what they make for garbage, of which there is next to none."""

import gc
import importlib
import sys


def import_quickly(module: str) -> None:
    """With torch and transformers, this saves a sixth of the time."""
    if module in sys.modules or not gc.isenabled():
        importlib.import_module(module)  # which waits, if another thread is in the middle of it
        return
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        if not gc.get_freeze_count():
            # This moves all objects to the oldest generation. As young ones, they would be searched twice.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
