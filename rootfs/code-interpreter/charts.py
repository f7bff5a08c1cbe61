"""Describes a Matplotlib figure as data, in the form of E2B's SDKs."""

import math
import re
from collections.abc import Iterable
from typing import Any

Chart = dict[str, Any]

UNIT = re.compile(r"\s\((.+)\)|\[(.+)\]")


def describe(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return next(iter(charts), None)


def describe_axes(axes: Any) -> Chart:
    def of_kind(artists: Iterable[Any], kind: str) -> list[Any]:
        return [artist for artist in artists if type(artist).__name__ == kind]

    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if wedges := of_kind(axes.patches, "Wedge"):
        return chart | {"type": "pie", "elements": [describe_wedge(wedge) for wedge in wedges]}
    chart |= describe_axis("x", axes.xaxis) | describe_axis("y", axes.yaxis)
    if groups := of_kind(axes.containers, "BarContainer"):
        return chart | {"type": "bar", "elements": describe_bars(axes, groups)}
    if clouds := of_kind(axes.collections, "PathCollection"):
        kind, series = "scatter", [(cloud, cloud.get_offsets()) for cloud in clouds]
    # The lines of a box plot stay out of the legend.
    elif lines := [line for line in axes.lines if line.get_label() != "_nolegend_"]:
        kind, series = "line", [(line, line.get_xydata()) for line in lines]
    else:
        return chart
    elements = [
        {
            "label": label_of(artist, f"Line {index}"),
            "points": [[value_of(axes.xaxis, x), value_of(axes.yaxis, y)] for x, y in points],
        }
        for index, (artist, points) in enumerate(series)
    ]
    return chart | {"type": kind, "elements": elements}


def describe_axis(name: str, axis: Any) -> Chart:
    label = axis.get_label_text()
    unit = UNIT.search(label)
    return {
        f"{name}_label": label or None,
        f"{name}_unit": unit and (unit[1] or unit[2]),
        f"{name}_scale": scale_of(axis),
        f"{name}_ticks": [value_of(axis, tick) for tick in axis.get_ticklocs()],
        f"{name}_tick_labels": [text.get_text() for text in axis.get_ticklabels()],
    }


def describe_wedge(wedge: Any) -> Chart:
    angle = abs(float(wedge.theta2 - wedge.theta1))
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def describe_bars(axes: Any, groups: list[Any]) -> list[Chart]:
    bars = []
    for index, group in enumerate(groups):
        is_upright = group.orientation != "horizontal"
        axis = axes.xaxis if is_upright else axes.yaxis
        # Numbers that Matplotlib chose for an axis name no bar.
        has_names = type(axis.get_major_locator()).__name__ != "AutoLocator"
        ticks = list(zip(axis.get_ticklocs(), axis.get_ticklabels())) if has_names else []
        for bar, value in zip(group, group.datavalues, strict=True):
            centre = float(bar.get_center()[0 if is_upright else 1])
            names = [(abs(at - centre), text.get_text()) for at, text in ticks]
            label = min(names, default=(0, f"{centre:g}"))[1]
            name = label_of(group, f"Group {index}")
            bars.append({"label": label, "group": name, "value": finite(value)})
    return bars


def scale_of(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def value_of(axis: Any, position: float) -> str | float | None:
    from matplotlib import dates

    number, scale = finite(position), scale_of(axis)
    if number is not None and scale == "datetime":
        return str(dates.num2date(number).isoformat())
    if number is not None and scale == "categorical":
        return str(axis.get_major_formatter()(number))
    return number


def finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def label_of(artist: Any, default: str) -> str:
    label = str(artist.get_label())
    return default if label.startswith("_") else label
