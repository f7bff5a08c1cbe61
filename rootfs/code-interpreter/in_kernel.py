"""Runs inside each kernel. It adds the forms in which the SDKs expect charts and tables."""

import contextlib
import io
import json
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import charts
from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython


def install() -> None:
    def add(mime: str, module: str, name: str, describe: Callable[[Any], object]) -> None:
        # Matplotlib removes whatever is registered for figures, so this checks the type itself.
        class Formatter(BaseFormatter):  # type: ignore[misc]
            def __call__(self, shown: object) -> object:
                # What cannot be described is still shown in its other forms.
                with contextlib.suppress(Exception):
                    if isinstance(shown, getattr(sys.modules[module], name)):
                        return describe(shown)
                return None

        display = get_ipython().display_formatter
        display.formatters[mime] = Formatter(parent=display)

    add("e2b/chart", "matplotlib.figure", "Figure", charts.describe)
    add("e2b/data", "pandas", "DataFrame", describe_table)


def describe_table(table: Any) -> dict[str, list[object]]:
    parts = json.loads(table.to_json(orient="split", date_format="iso", double_precision=15))
    names = enumerate(parts["columns"])
    return {str(name): [row[index] for row in parts["data"]] for index, name in names}


def preload() -> None:
    """Loads what most code needs, so that it is in the snapshot."""
    import pandas  # noqa: F401
    from matplotlib import pyplot

    pyplot.figure().add_subplot().figure.savefig(io.BytesIO())
    pyplot.close()


def renew(variables: dict[str, str]) -> None:
    """Every clone of the snapshot starts with the same random state."""
    os.environ.update(variables)
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def set_for_next_cell(variables: dict[str, str]) -> None:
    events, before = get_ipython().events, {name: os.environ.get(name) for name in variables}

    def restore(_: object) -> None:
        events.unregister("post_run_cell", restore)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    os.environ.update(variables)
    events.register("post_run_cell", restore)
