"""The picture of a run's losses."""

import threading
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from lmkiln.core.checkpoint import Metric, curve
from lmkiln.system import storage


def start_importing() -> None:
    """Matplotlib's first import lists the machine's fonts, which takes seconds that a run's end does not have."""
    threading.Thread(target=import_module, args=("matplotlib.figure",), name="lmkiln-charts").start()


def draw_losses(metrics: Sequence[Metric], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=110)
    axes = figure.add_axes((0.09, 0.13, 0.88, 0.83))
    late = []
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        points = curve(metrics, key)
        if points:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.3, markersize=4)
            late += [loss for _, loss in points[len(points) // 25 :]]
    if late:  # the first steps' fall would flatten the rest
        margin = 0.1 * (max(late) - min(late)) + 0.01
        axes.set_ylim(min(late) - margin, max(late) + margin)
        axes.legend(frameon=False)
    axes.set(xlabel="tokens read", ylabel="loss (nats a token)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    with storage.replacing(path, durable=False) as partial:
        figure.savefig(partial, format="png")
