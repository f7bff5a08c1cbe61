"""Reseeds Python's random generators when Hotcell has cloned this process."""

import os
import signal
import sys

HERE = os.path.dirname(__file__)


def reseed(*_: object) -> None:
    modules = sys.modules
    # A module may be only half imported.
    for name in ("random", "numpy.random"):
        getattr(modules.get(name), "seed", lambda: None)()
    if hasattr(modules.get("_ssl"), "RAND_add"):
        modules["_ssl"].RAND_add(os.urandom(32), 32.0)
    if "tempfile" in modules:
        vars(modules["tempfile"])["_name_sequence"] = None
    os.close(os.open(os.path.join(HERE, "reseeded", str(os.getpid())), os.O_CREAT))


def run_hidden_module() -> None:
    """Runs the image's own module of this name, which this one hides."""
    sys.path[:] = [path for path in sys.path if path != HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


try:
    signal.signal(signal.SIGURG, reseed)
except ValueError:
    pass  # Only the main interpreter can handle signals.
run_hidden_module()
