"""The share of an Ascend link's peak that whole pulls reach beside an engine's Python. Modelled.

Both sides are real agents in processes of their own, with the copier that an NPU runs and torch
caches at 1/256 of the real size. The link is a model of Huawei's published rates. No NPU is used.

A share is the time that the bytes would take at the link's peak, over the time from pull() to the
last result. Each model's slowest round is dropped, and a figure is the mean of the models. "direct"
is calculated: the most that a connector can reach if it reads each scattered page by itself. Blocks
that are neighbours on both sides make one read, so unscattered ones would reach more.
"""

import itertools
from contextlib import ExitStack
from statistics import mean

import click

from builds import against
from figures import chart_option, json_option, print_markdown, print_table, write_json
from modelled import CACHE_BYTES, Engines, profile_option
from pdkv.tools.rig import machine
from pdkv.tools.rig.engine import ACTIVITIES
from workers.link import Profile
from workers.scaled import MODELS, SCALE, ScaledShape

DEFAULT_MODELS = ("mla", "gqa")
PATHS = ("auto", "direct", "staged")
JOBS = {"256MiB": (1, 256 << 20), "2GiB": (1, 2 << 30), "8x256MiB": (8, 256 << 20)}
JOB_TITLES = {"256MiB": "256 MiB", "2GiB": "2 GiB", "8x256MiB": "8 x 256 MiB"}
CASE_KEYS = ("profile", "engine", "job", "build", "path")
PARTS = {
    "reading_seconds": "reading",
    "before_first_read_seconds": "idle before the first read",
    "between_reads_seconds": "between reads",
    "after_last_read_seconds": "after the last",
    "late_return_seconds": "calls' late returns",
}


def sample(pair, profile, model, engine, job):
    count, nbytes = JOBS[job]
    blocks = nbytes // model.block_bytes
    started, ended, calls = pair.pull(count, blocks, engine)
    return {
        "seconds": ended - started,
        "seconds_at_peak": count * blocks * model.block_bytes / profile.peak,
        "calls": len(calls),
        "reads": sum(call.reads for call in calls),
        "reading_seconds": sum(call.end - call.start for call in calls),
        "before_first_read_seconds": calls[0].start - started,
        "between_reads_seconds": sum(b.start - a.end for a, b in itertools.pairwise(calls)),
        "after_last_read_seconds": ended - calls[-1].end,
        "late_return_seconds": sum(call.back - call.end for call in calls),
        "timeline": [
            [call.start - started, call.end - started, call.reads, call.nbytes] for call in calls
        ],
    }


def summary(samples):
    """The means of all rounds but the slowest, and the timeline of the median round."""
    ordered = sorted(samples, key=lambda sample: sample["seconds"])
    kept = ordered[:-1] or ordered
    means = {key: mean(each[key] for each in kept) for key in kept[0] if key != "timeline"}
    return {
        "modelled_share_of_peak": means["seconds_at_peak"] / means["seconds"],
        **means,
        "sample_seconds": [sample["seconds"] for sample in samples],
        "timeline": kept[len(kept) // 2]["timeline"],
    }


def measure(variants, profile, model, engines, jobs, *, ranks, rounds, part_full):
    """Maps (engine, job, build, path) to a summary. The variants, (build, path), take turns."""
    shape = ScaledShape(model, CACHE_BYTES // model.block_bytes)
    summaries = {}
    direct = {"modelled_direct_share_of_peak": profile.direct_share(model)}
    with ExitStack() as stack:
        pairs = [
            Engines(stack, build, shape, profile, ranks=ranks, path=path, part_full=part_full)
            for build, path in variants
        ]
        for pair in pairs:
            pair.warm_up(shape.num_blocks // 2)
        for engine, job in itertools.product(engines, jobs):
            turns = [
                [sample(pair, profile, model, engine, job) for pair in pairs] for _ in range(rounds)
            ]
            for (build, path), samples in zip(variants, zip(*turns, strict=True), strict=True):
                summaries[engine, job, build.name, path] = direct | summary(samples)
    return summaries


def mean_of_models(models):
    """The means of the models' summaries, with all their samples and the first one's timeline."""
    first = next(iter(models.values()))
    means = {
        key: mean(each[key] for each in models.values())
        for key in first
        if key not in ("sample_seconds", "timeline")
    }
    samples = [seconds for each in models.values() for seconds in each["sample_seconds"]]
    return means | {"sample_seconds": samples, "timeline": first["timeline"], "models": models}


def print_shares(results, jobs, models):
    """The table of shares. The build and the path get a column only if they vary."""
    defaults = {"build": results[0]["build"], "path": "auto"}
    varied = [key for key, usual in defaults.items() if any(x[key] != usual for x in results)]
    rows = {}
    shown = set()
    for case in results:
        names = case["engine"], *(case[key] for key in varied)
        link = [f"`{case['profile']}`", f"{case['modelled_direct_share_of_peak']:.2f}"]
        if case["profile"] in shown:
            link = ["", ""]
        shown.add(case["profile"])
        row = rows.setdefault((case["profile"], names), [*link, *names])
        row.append(f"{case['modelled_share_of_peak']:.2f}")
    click.echo(f"Share of the link's peak, mean of {' and '.join(models)} (modelled, no NPU)\n")
    titles = [JOB_TITLES[job] for job in jobs]
    print_markdown(
        ["Modelled link", "Direct", "Engines", *map(str.title, varied), *titles], rows.values()
    )


def print_trace(name, case):
    click.echo(f"{name}: {case['seconds'] * 1e3:.2f} ms a round (modelled)")
    rows = [
        [part, f"{case[key] * 1e3:.2f}", f"{case[key] / case['seconds']:.0%}"]
        for key, part in PARTS.items()
    ]
    print_table(["the link's time"], ["ms", "share"], rows)
    click.echo(
        f"At the peak, reading would take {case['seconds_at_peak'] * 1e3:.2f} ms. Late returns are "
        "the wait for a core and the GIL as a call ends; they overlap the other parts."
    )
    rows = []
    last = 0
    for start, end, reads, nbytes in case["timeline"]:
        times = (f"{each * 1e3:.2f}" for each in (start, start - last, end - start))
        rows.append([*times, str(reads), f"{nbytes / (1 << 20):.1f}"])
        last = end
    click.echo("The calls of the median round")
    print_table([], ["at, ms", "idle before, ms", "reading, ms", "reads", "MiB"], rows)


def _repeatable(*names, of, default):
    return click.option(
        *names,
        multiple=True,
        type=click.Choice(list(of)),
        default=list(default),
        callback=lambda _, __, values: list(dict.fromkeys(values)),
    )


def _label(build, path):
    return build.label if path == "auto" else f'{build.label}, path="{path}"'


@click.command(help=__doc__, context_settings={"show_default": True})
@profile_option
@_repeatable("-e", "--engine", "engines", of=ACTIVITIES, default=ACTIVITIES)
@_repeatable("-j", "--job", "jobs", of=JOBS, default=JOBS)
@_repeatable("-m", "--model", "--shape", "models", of=MODELS, default=DEFAULT_MODELS)
@_repeatable("--path", "paths", of=PATHS, default=["auto"])
@click.option("--ranks", is_flag=True, help="The prompt's rank and desk in two processes.")
@click.option("--part-full", is_flag=True, help="Prompts end one token into their last block.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@against
@click.option("--trace", is_flag=True, help="Show where the link is idle, for each chosen case.")
@json_option()
@chart_option()
def main(
    profiles,
    engines,
    jobs,
    models,
    paths,
    ranks,
    part_full,
    rounds,
    builds,
    trace,
    json_to,
    chart_to,
):
    if chart_to:
        import chart  # only a chart needs matplotlib

    heading = machine.heading()
    results = []
    variants = list(itertools.product(builds, paths))
    for name in profiles:
        profile = Profile.named(name)
        measured = {}
        for model in models:
            click.echo(f"{name}, {model} ...", err=True)
            measured[model] = measure(
                variants,
                profile,
                MODELS[model],
                engines,
                jobs,
                ranks=ranks,
                rounds=rounds,
                part_full=part_full,
            )
        for key in measured[models[0]]:
            case = mean_of_models({model: measured[model][key] for model in models})
            results.append(dict(zip(CASE_KEYS, (name, *key), strict=True)) | case)
    for case in results:
        if trace:
            for model, figures in case["models"].items():
                print_trace(", ".join([*(case[key] for key in CASE_KEYS), model]), figures)
        else:
            for figures in (case, *case["models"].values()):
                del figures["timeline"]
    print_shares(results, jobs, models)
    if json_to:
        write_json(
            json_to,
            heading,
            modelled=True,
            scale=SCALE,
            copier="torch",
            shape="+".join(models),
            ranks=ranks,
            part_full=part_full,
            rounds=rounds,
            results=results,
        )
    if chart_to:
        labels = {(build.name, path): _label(build, path) for build, path in variants}
        chart.draw_link_fill(results, labels, models, chart_to)


if __name__ == "__main__":
    main()
