"""The chart of compare.py."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pdkv.bench.tables import GIB

_TITLES = {
    "shm": "Same host, KVCache.allocate",
    "cma": "Same host, the engine's own memory",
    "tcp": "TCP over loopback",
}
_COLOURS = {"pdkv": "#0b62c4", "NIXL": "#e69f00", "Mooncake": "#009e73", "pyzmq": "#a3a9b0"}
_LIMIT = "limit, 2 threads"
_LIMIT_STYLE = {"color": "#222222", "linestyle": (0, (2, 1.5)), "linewidth": 1.2}


def draw(best, machine, path):
    """`best` maps (workload, transport) to each contender's bytes a second."""
    transports = list(dict.fromkeys(transport for _, transport in best))
    figure = Figure(figsize=(11, 4.4), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(transports), squeeze=False)[0]
    for axes, transport in zip(panels, transports, strict=True):
        _panel(axes, {name: rates for (name, over), rates in best.items() if over == transport})
        axes.set_title(_TITLES[transport], loc="left", fontsize=11)
    ran = {contender for rates in best.values() for contender in rates}
    keys = [Patch(color=colour, label=name) for name, colour in _COLOURS.items() if name in ran]
    keys.append(Line2D([], [], label="bare copy on two threads, no protocol", **_LIMIT_STYLE))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(
        f"Pulling scattered KV blocks between two processes on {machine['cores']} cores of "
        f"{machine['cpu']} (CPU only: no NPU, no RDMA)",
        fontsize=12,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "pdkv"}):  # the same figures give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _panel(axes, workloads):
    for row, rates in enumerate(workloads.values()):
        names = [name for name in _COLOURS if name in rates]
        height = 0.8 / len(names)
        for place, name in enumerate(names):
            value, y = rates[name] / GIB, row - 0.4 + (place + 0.5) * height
            bar = axes.barh(y, value, height * 0.9, color=_COLOURS[name])
            label = f"{value:.1f}" if value >= 1 else f"{value:.2f}"
            if name == "pdkv" and "NIXL" in rates:
                label += f" ({rates[name] / rates['NIXL']:.1f}x NIXL)"
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bar, [label], padding=3, fontsize=8.5, bbox=backing)
        axes.plot([rates[_LIMIT] / GIB] * 2, [row - 0.44, row + 0.44], **_LIMIT_STYLE)
    axes.set_xlim(0, 1.45 * max(max(rates.values()) for rates in workloads.values()) / GIB)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.set_xlabel("GiB/s")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
