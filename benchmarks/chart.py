"""The charts of compare.py and link_fill.py."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pdkv.tools.bench.tables import GIB

_TITLES = {
    "shm": "Same host, KVCache.allocate",
    "cma": "Same host, the engine's own memory",
    "tcp": "TCP over loopback",
}
_COLOURS = {"pdkv": "#0b62c4", "NIXL": "#e69f00", "Mooncake": "#009e73", "pyzmq": "#a3a9b0"}
_LIMIT = "limit, 2 threads"
_LIMIT_STYLE = {"color": "#222222", "linestyle": (0, (2, 1.5)), "linewidth": 1.2}
_DIRECT_STYLE = {"color": "#d55e00", "linewidth": 1.6}
_VARIANT_COLOURS = (_COLOURS["pdkv"], "#b9bec4", "#009e73", "#56b4e9", "#6b7077", "#cc79a7")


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
    _save(figure, path)


def _save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "pdkv"}):  # the same figures give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _panel(axes, workloads):
    for row, rates in enumerate(workloads.values()):
        names = [name for name in _COLOURS if name in rates]
        height = 0.8 / len(names)
        for place, name in enumerate(names):
            value = rates[name] / GIB
            y = row - 0.4 + (place + 0.5) * height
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


def draw_link_fill(results, labels, models, path):
    """`results` are the cases of link_fill.py. `labels` names each (build, path), in order."""
    profiles, engines, jobs = (
        list(dict.fromkeys(each[key] for each in results)) for key in ("profile", "engine", "job")
    )
    variants = list(labels)
    row_inches = max(0.34, 0.2 * len(variants))
    size = (max(8.5, 1.4 + 2.7 * len(profiles)), 2.1 + row_inches * len(engines) * len(jobs))
    figure = Figure(figsize=size, layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(profiles), squeeze=False, sharey=True)[0]
    places = {
        (engine, job): band * (len(jobs) + 0.5) + row
        for band, engine in enumerate(engines)
        for row, job in enumerate(jobs)
    }
    colours = dict(zip(variants, _VARIANT_COLOURS, strict=False))
    height = 0.84 / len(variants)
    for each in results:
        axes = panels[profiles.index(each["profile"])]
        share = each["modelled_share_of_peak"]
        y = places[each["engine"], each["job"]] - 0.42
        variant = each["build"], each["path"]
        y += (variants.index(variant) + 0.5) * height
        bar = axes.barh(y, 100 * share, height * 0.92, color=colours[variant])
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
        axes.bar_label(bar, [f"{share:.0%}"], padding=3, fontsize=8.5, bbox=backing)
    direct = {each["profile"]: each["modelled_direct_share_of_peak"] for each in results}
    for axes, profile in zip(panels, profiles, strict=True):
        axes.axvline(100 * direct[profile], **_DIRECT_STYLE)
        axes.set_title(f"{profile} (modelled)", loc="left", fontsize=11)
        axes.axvline(100, zorder=0, **_LIMIT_STYLE)
        axes.set_xlim(0, 112)
        axes.set_xticks([0, 50, 100], ["0", "50%", "100%"])
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    names = [job.replace("x", " x ").replace("MiB", " MiB").replace("GiB", " GiB") for job in jobs]
    panels[0].set_yticks(list(places.values()), names * len(engines))
    panels[0].invert_yaxis()
    bands = panels[0].secondary_yaxis("left")
    middles = [places[engine, jobs[0]] + (len(jobs) - 1) / 2 for engine in engines]
    bands.set_yticks(middles, [f"{engine}\nengines" for engine in engines], weight="bold")
    bands.tick_params(length=0, pad=76)
    keys = [Patch(color=colour, label=labels[name]) for name, colour in colours.items()]
    keys.append(Line2D([], [], label="the most without gathering", **_DIRECT_STYLE))
    keys.append(Line2D([], [], label="the link's peak", **_LIMIT_STYLE))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(
        "How much of an Ascend link a pull fills, beside the engines' own Python\n"
        "Modelled on a CPU, not measured on an NPU. "
        f"Scattered {' and '.join(models)} blocks, pull() to result.",
        fontsize=12,
    )
    _save(figure, path)
