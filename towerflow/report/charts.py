"""Charts as inline SVG. Titles and legends are the page's, so no user's name passes through matplotlib."""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

COLOURS = 8
_MOST_POINTS, _MOST_BARS, _MOST_DOTS = 400, 60, 30
_LARGEST = 1e100  # beyond it, working out an axis can overflow
# matplotlib draws in stand-in colours, which become the page's variables and so follow its scheme.
_VARIABLES = ("faint", "rule", "data", "compute", "exchange", "callbacks", *(f"run{n}" for n in range(COLOURS)))
_STAND_IN = {name: f"#0101{number:02x}" for number, name in enumerate(_VARIABLES)}
_LINE_STYLES = ("solid", "dashed", "dotted")
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": _STAND_IN["rule"],
    "grid.color": _STAND_IN["rule"],
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _STAND_IN["faint"]),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "ytick.minor.size"), 0),
}


class Line(NamedTuple):
    """One run's curve in a chart: the run's number, its points, and the steps at which it resumed."""

    run: int
    steps: Sequence[int]
    values: Sequence[float]
    resumed_at: Sequence[int]


def look_of(run: int) -> tuple[str, str]:
    """Return the CSS variable for the colour of run number `run`, and its line style."""
    return f"run{run % COLOURS}", _LINE_STYLES[run // COLOURS % len(_LINE_STYLES)]


def needs_log_scale(lines: Sequence[Line]) -> bool:
    """Return whether a few large values in `lines` would flatten the rest."""
    values = np.concatenate([np.asarray(line.values, float) for line in lines])
    values = values[~np.isnan(values)]
    return bool(len(values) and values.min() > 0 and values.max() / 50 > np.median(values))


def curves(lines: Sequence[Line]) -> str:
    """Return an SVG chart of `lines` against the step."""
    with _axes("step", width=3.5, height=2.5) as axes:
        if needs_log_scale(lines):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(lambda value, _: _short(value))
            axes.yaxis.set_minor_formatter(lambda *_: "")
        for line in lines:
            variable, style = look_of(line.run)
            steps, values = thin(np.asarray(line.steps), np.clip(np.asarray(line.values, float), -_LARGEST, _LARGEST))
            gaps = np.pad(np.isnan(values), 1, constant_values=True)
            dots = np.full(len(values), len(values) <= _MOST_DOTS) | (gaps[:-2] & gaps[2:])
            colour = _STAND_IN[variable]
            axes.plot(steps, values, color=colour, linestyle=style, lw=1.5, marker="o", ms=2.5, markevery=dots)
            axes.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)  # gaps at the ends show too
            for step in line.resumed_at[-_MOST_DOTS:]:
                axes.axvline(step, color=colour, linestyle=(0, (1, 3)), lw=1)
        axes.autoscale_view()
        return _svg(axes)


def thin(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return fewer points: the ends, and each stretch's lowest and highest value, so that spikes stay."""
    if len(values) <= _MOST_POINTS:
        return steps, values
    kept = {0, len(values) - 1}
    for part in np.array_split(np.arange(len(values)), _MOST_POINTS // 2):
        finite = part[~np.isnan(values[part])]
        kept.update(finite[[values[finite].argmin(), values[finite].argmax()]] if len(finite) else part[:1])
    return steps[sorted(kept)], values[sorted(kept)]


def epoch_times(seconds: dict[int, dict[str, float]], phases: Sequence[str]) -> str:
    """Return an SVG of each epoch's `seconds`, stacked by `phases`. In a long run, a bar averages several epochs."""
    groups = np.array_split(np.array(sorted(seconds)), min(len(seconds), _MOST_BARS))
    middles, widths = [(g[0] + g[-1]) / 2 for g in groups], [0.8 * (g[-1] - g[0] + 1) for g in groups]
    with _axes("epoch", width=6.2, height=1.7) as axes:
        axes.xaxis.grid(False)
        bottoms = np.zeros(len(groups))
        for phase in phases:
            heights = np.array([np.mean([seconds[epoch].get(phase, 0) for epoch in group]) for group in groups])
            axes.bar(middles, heights, widths, bottoms, color=_STAND_IN[phase], linewidth=0)
            bottoms = bottoms + heights
        return _svg(axes)


@contextlib.contextmanager
def _axes(x_label: str, width: float, height: float) -> Iterator[Any]:
    from matplotlib import figure, style, ticker

    with style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        axes = figure.Figure((width, height)).add_subplot()
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: _short(value))
        yield axes


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 10_000) <= abs(value) < 1e12:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _svg(axes: Any) -> str:
    width, height = axes.figure.get_size_inches() * 72
    # From the labels' lengths, as the browser chooses the font.
    left = 8 + 6.2 * max(4, *(len(_short(tick)) for tick in axes.get_yticks()))
    axes.figure.subplots_adjust(left / width, 30 / height, 1 - 14 / width, 1 - 7 / height)
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", transparent=True)
    drawing = file.getvalue().partition("</metadata>")[2]
    drawing = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"|font-family:[^;"]*;?|font:[^;"]*;?', "", drawing)
    drawing = re.sub(r"(\.\d\d)\d+(?![^<]*</text>)", r"\1", drawing)  # coordinates, and not the ticks' labels
    for name, stand_in in _STAND_IN.items():
        drawing = drawing.replace(f": {stand_in}", f": var(--{name})")
    return f'<svg viewBox="0 0 {width:g} {height:g}">{" ".join(drawing.split())}'
