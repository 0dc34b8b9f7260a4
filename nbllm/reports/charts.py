"""Line charts over a run's steps, as SVG. They hold no user's text."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

#: A longer curve is averaged down to so many points.
MOST_POINTS = 400
BLUE = "#0b62a4"
ORANGE = "#c75300"
GREEN = "#1b7a4b"
GREY = "#8a939c"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebee",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 7),
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Curve:
    name: str
    by_step: Mapping[int, float]
    colour: str = BLUE
    is_dotted: bool = False


def _points(curve: Curve) -> tuple[list[float], list[float]]:
    parts = np.array_split(np.array(list(curve.by_step.items())), min(MOST_POINTS, len(curve.by_step)))
    steps, values = np.transpose([part.mean(axis=0) for part in parts])
    return steps.tolist(), values.tolist()


def chart(*curves: Curve, best: tuple[int, float] | None = None, is_main: bool = False) -> Markup:
    """The main chart is wide and has a legend. The others begin at zero."""
    salt = curves[0].name  # the charts of a page must not share the names of their parts
    with (
        matplotlib.rc_context(matplotlib.rcParamsDefault),
        matplotlib.rc_context(_STYLE | {"svg.hashsalt": salt}),
    ):
        figure = Figure(figsize=(9, 3.4) if is_main else (3, 2.1), layout="constrained")
        axes = figure.subplots()
        for curve in (curve for curve in curves if curve.by_step):
            marker = "o" if 1 <= len(curve.by_step) <= (60 if curve.is_dotted else 1) else ""
            axes.plot(*_points(curve), label=curve.name, color=curve.colour, lw=1.3, marker=marker, ms=3.5)
        if best:
            axes.axvline(best[0], color="black", lw=0.7, ls="--")
            axes.plot(*best, "k*", ms=11, label=f"best: step {best[0]:,}")
        if is_main:
            figure.legend(loc="outside upper center", ncols=4)
        else:
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        drawn = io.StringIO()
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = drawn.getvalue()
    return Markup(re.sub(r'<g id="\w[\w.]*_\d+"', "<g", svg[svg.index("<svg") :]))
