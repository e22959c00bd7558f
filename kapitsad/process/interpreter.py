"""Python's own settings in a process that serves."""

import gc
import sys


def favour_the_device_thread() -> None:
    """Shorten the two waits that Python itself can put between one pass and the next."""
    # A full collection would walk the libraries and the tokenizer, for a tenth of a second.
    gc.collect()
    gc.freeze()
    # A thread that renders a template keeps the interpreter's lock for this long. Less would cut launches in two.
    sys.setswitchinterval(0.002)
