"""Times memspy beside its peers, each in turn in one run. Arguments: the binary, then the sections to run."""
import json
import os
import re
import signal
import statistics
import subprocess as sp
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMSPY = str(Path(sys.argv[1]).resolve())
RUNS = 5
ENVIRONMENT = os.environ | {"PYTHONMALLOC": "malloc", "PYTHONHASHSEED": "0", "CPATH": str(HERE.parent / "corpus")}


def run(*argv):
    return sp.run([str(a) for a in argv], check=True, stdin=sp.DEVNULL, capture_output=True, text=True, env=ENVIRONMENT)


def medians(*commands, runs=RUNS):
    """Wall seconds of each command, whole process."""
    seconds = [[] for _ in commands]
    for _ in range(runs):
        for command, times in zip(commands, seconds):
            start = time.monotonic()
            sp.run([str(a) for a in command], check=True, stdin=sp.DEVNULL, stdout=sp.DEVNULL, stderr=sp.DEVNULL, env=ENVIRONMENT)
            times.append(time.monotonic() - start)
    return [statistics.median(times) for times in seconds]


def built(source):
    out = Path(source.stem).resolve()
    if not out.exists():
        run("cc", "-O2", "-g", "-pthread", source, "-o", out)
    return out


def workloads():
    folder = HERE / "workloads"
    return {
        "churn": [built(folder / "churn.c")],
        "python": ["/usr/bin/python3", folder / "parse.py"],
        "sqlite": ["sqlite3", ":memory:", f".read {folder / 'index.sql'}"],
        "lua": ["lua5.4", folder / "trees.lua"],
    }


def traced(argv, *options):
    return [MEMSPY, "run", "--batch", "-o", "run.memspy", *options, "--", *argv]


def report():
    return json.loads(run(MEMSPY, "report", "--format", "json", "--top", "1", "run.memspy").stdout)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*heads):
    print()
    row(*heads)
    row(*["---"] * len(heads))


def overhead():
    table("workload", "allocations", "native", "memspy adds", "heaptrack adds", "ratio")
    ratios = []
    for name, argv in workloads().items():
        native, ours, peer = medians(argv, traced(argv), ["heaptrack", "-o", "peer", *argv])
        ratios.append((peer - native) / max(ours - native, 0.001))
        row(name, f"{report()['totals']['calls'] / 1e6:.1f} M", f"{native:.2f} s", f"{ours - native:.2f} s",
            f"{peer - native:.2f} s", f"1/{ratios[-1]:.1f}")
    row("geometric mean", "", "", "", "", f"1/{statistics.geometric_mean(ratios):.1f}")


def commands():
    table("command", "memspy", "peer", "ratio")

    def compare(name, ours, peer, runs=RUNS):
        a, b = medians(ours, peer, runs=runs)
        row(name, f"{a * 1000:.0f} ms", f"{b * 1000:.0f} ms ({peer[0]})", f"1/{b / a:.1f}")

    compare("run true", traced(["true"]), ["heaptrack", "-o", "peer", "/bin/true"])
    for name, argv in (("ls", ["ls"]), ("python", workloads()["python"])):
        run(*traced(argv))
        run("heaptrack", "-o", name, *argv)
        peer = ["heaptrack_print", next(Path().glob(f"{name}.*z*"))]
        compare(f"report, {name}", [MEMSPY, "report", "run.memspy"], peer, 3)
        compare(f"report --format json, {name}", [MEMSPY, "report", "--format", "json", "run.memspy"], [*peer, "-F", "stacks"], 3)


def breakpoints():
    count = 50000
    many, none = medians(*(traced([*workloads()["churn"], n], "--probes=break") for n in (count, 0)), runs=3)
    print(f"\nBreak probes add {(many - none) / (2 * count) * 1e6:.0f} us to each allocation or free, at 25 frames.")


def pauses():
    table("target", "longest stop, median", "longest stop, worst")
    for name, setup in (("100 idle threads", ["idle 99"]), ("100 threads, 8 allocating", ["idle 91", "busy 8 100"])):
        with sp.Popen([built(HERE.parent / "fixtures/puppet.c")], stdin=sp.PIPE, stdout=sp.PIPE, text=True) as target:
            for line in setup:
                print(line, file=target.stdin, flush=True)
            for _ in range(len(setup) + 1):
                target.stdout.readline()
            stops = []
            for _ in range(20):
                run(MEMSPY, "attach", "--duration", "20ms", "-o", "run.memspy", target.pid)
                stops.append(report()["capture"]["longest_stop_ms"])
            target.send_signal(signal.SIGKILL)
        row(name, f"{statistics.median(stops):.1f} ms", f"{max(stops):.1f} ms")


def accuracy():
    table("workload", "calls", "from valgrind's", "bytes", "from valgrind's")
    for name, argv in list(workloads().items())[1:]:
        run(*traced(argv))
        totals = report()["totals"]
        text = run("valgrind", "--undef-value-errors=no", *argv).stderr.replace(",", "")
        calls, size = map(int, re.search(r"usage: (\d+) allocs \d+ frees (\d+) bytes", text).groups())
        row(name, f"{totals['calls']:,}", f"{totals['calls'] / calls - 1:+.4%}", f"{totals['bytes']:,}", f"{totals['bytes'] / size - 1:+.4%}")


SECTIONS = {section.__name__: section for section in (overhead, commands, breakpoints, pauses, accuracy)}

with tempfile.TemporaryDirectory(prefix="memspy-bench-") as scratch:
    os.chdir(scratch)
    for chosen in sys.argv[2:] or SECTIONS:
        SECTIONS[chosen]()
