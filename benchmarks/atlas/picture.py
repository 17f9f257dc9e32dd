"""The atlas as a heat map: a row for each method, and a column for each probe."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .entry import PROBES
from .results import MEASURED, OWN_TASK

COLUMNS = [*PROBES, OWN_TASK]
COLOURS = ScalarMappable(Normalize(-0.5, 0.5), LinearSegmentedColormap.from_list("", ["#d55e00", "#ffffff", "#0072b2"]))
KEY = (
    "Gain over the same run without the method; random play is 0 and the expert is 1.\n"
    "Coloured and bold: better or worse. Grey: no effect found. Framed: designed for this. Empty: does not apply."
)


def _draw_cell(axes: Axes, line: int, cell: Any) -> None:
    column = COLUMNS.index(cell.column)
    is_settled = cell.verdict in ("better", "worse")
    fill = COLOURS.to_rgba(cell.gain) if is_settled else "#f0f1f3"
    frame = "#000000" if cell.designed_for else "none"
    axes.add_patch(Rectangle((column - 0.47, line - 0.44), 0.94, 0.88, facecolor=fill, edgecolor=frame, linewidth=0.8))
    ink = "#6b7078"
    if is_settled:
        ink = "#ffffff" if abs(cell.gain) > 0.4 else "#000000"
    weight = "bold" if is_settled else "normal"
    axes.text(column, line, f"{cell.gain:+z.2f}", ha="center", va="center", fontsize=7, color=ink, fontweight=weight)


def _draw_panel(axes: Axes, methods: list[str], cells: pd.DataFrame, lines: int) -> None:
    drawn = cells[cells["method"].isin(methods) & cells["verdict"].isin(MEASURED)]
    for cell in drawn.itertuples():
        _draw_cell(axes, methods.index(cell.method), cell)
    axes.set(xlim=(-0.5, len(COLUMNS) - 0.5), ylim=(lines - 0.5, -0.5))
    axes.set_xticks(range(len(COLUMNS)), COLUMNS, rotation=40, ha="left", rotation_mode="anchor")
    axes.set_yticks(range(len(methods)), methods)
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=8.5)
    axes.spines[:].set_visible(False)


def _with_a_row_for_each_task(cells: pd.DataFrame) -> pd.DataFrame:
    """A method with several tasks of its own gets a row for each."""
    shares_a_place = cells.duplicated(["method", "column"], keep=False)
    return cells.assign(method=cells["method"].mask(shares_a_place, cells["method"] + ": " + cells["probe"]))


def heat_map(cells: pd.DataFrame) -> Figure:
    cells = _with_a_row_for_each_task(cells)
    methods = list(dict.fromkeys(cells["method"]))
    lines = (len(methods) + 1) // 2
    figure = Figure(figsize=(14.5, 0.25 * lines + 1.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_panel(left, methods[:lines], cells, lines)
    _draw_panel(right, methods[lines:], cells, lines)
    figure.supxlabel(KEY, fontsize=9)
    return figure
