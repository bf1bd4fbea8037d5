"""What being watched costs the target."""
import contextlib
import random
import re
import signal
import statistics
import subprocess as sp
import time
from pathlib import Path

from timing import HERE, MEMSPY, additions, built, cpu_seconds, medians, on_core, puppet, redis, report, row, run, running, side_by_side, table, traced, workloads

JEMALLOC = ["env", "LD_PRELOAD=libjemalloc.so.2"]
PROFILING = "MALLOC_CONF=prof:true,lg_prof_sample:19"


def fraction(part, whole):
    return f"1/{whole / part:.1f}" if part > 0 and whole > 0 else "lost in noise"


def exact(prefix=(), runs=7):
    table("workload", "allocations", "native", "memspy adds", "heaptrack adds", "ratio", "CPU ratio", "memspy's memory", "heaptrack's")
    shares = []
    for name, argv in workloads().items():
        commands = (argv, traced(argv), ["heaptrack", "-o", "peer", *argv])
        native, ours, peer = additions(*([*prefix, *command] for command in commands), runs=runs)
        shares.append(ours.wall / peer.wall)
        facts = report()
        row(name, f"{facts['totals']['calls'] / 1e6:.1f} M", f"{native.wall:.2f} s", f"{ours.wall:.2f} s", f"{peer.wall:.2f} s",
            fraction(ours.wall, peer.wall), fraction(ours.cpu, peer.cpu),
            f"{facts['capture']['own_memory_bytes'] / 2**20:.0f} MiB", f"at most {peer.mib:.0f} MiB")
    row("geometric mean", "", "", "", "", fraction(statistics.geometric_mean(shares) if min(shares) > 0 else 0, 1), "", "", "")


def one_core():
    exact(on_core(0), runs=3)


def stops():
    table("one after another", "native", "memspy adds", "for each", "heaptrack adds")
    for kind, count in (("signals", 50000), ("threads", 5000), ("forks", 1000)):
        argv = [built(HERE / "workloads/stops.c"), kind, count]
        native, ours, peer = additions(argv, traced(argv), ["heaptrack", "-o", "peer", *argv], runs=5)
        row(f"{count:,} {kind}", f"{native.wall:.2f} s", f"{ours.wall:.2f} s", f"{ours.wall / count * 1e6:.0f} us", f"{peer.wall:.2f} s")


def sampled():
    table("workload", "native", "--sample 512k adds", "jemalloc's profiler adds")
    for name, argv in workloads().items():
        native, ours = additions(argv, traced(argv, "--sample=512k"), runs=7)
        plain, peer = additions([*JEMALLOC, *argv], [*JEMALLOC, PROFILING, *argv], runs=7)
        row(name, f"{native.wall:.2f} s", f"{ours.wall * 1000:.0f} ms ({ours.wall / native.wall:+.0%})",
            f"{peer.wall * 1000:.0f} ms ({peer.wall / plain.wall:+.0%})")


def spread(shares):
    low, middle, high = statistics.quantiles(shares)
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"


def in_target():
    table("workload", "a second native run", "--sample 512k", "jemalloc's profiler")
    for name, argv in workloads().items():
        native = on_core(0, *argv)
        commands = (native, native, on_core(1, *traced(native, "--sample=512k")), [*JEMALLOC, *native], [*JEMALLOC, PROFILING, *native])
        rounds = [side_by_side(*commands) for _ in range(7)]
        row(name, *(spread(times[index] / times[base] - 1 for times in rounds) for index, base in ((1, 0), (2, 0), (4, 3))))


def request_times(ways):
    """Microseconds of its own processor time for each request, of servers that share one core at one time."""
    count = 100000
    with contextlib.ExitStack() as stack:
        servers, spies = [], []
        for index, (prefix, options) in enumerate(ways):
            servers.append(stack.enter_context(redis(*on_core(0, *prefix), socket=f"{index}.sock")))
            if options:
                attach = on_core(1, MEMSPY, "attach", "--batch", "-o", f"{index}.memspy", *options, servers[-1].pid)
                spies.append(stack.enter_context(running(*attach, stderr=sp.PIPE)))
                spies[-1].stderr.readline()
        began = [cpu_seconds(server.pid) for server in servers]
        side_by_side(*(on_core(1, "redis-benchmark", "-s", f"{index}.sock", "-n", count // 2, "-r", 100000, "-t", "set,get") for index in range(len(ways))))
        used = [cpu_seconds(server.pid) - before for server, before in zip(servers, began)]
        for spy in spies:
            spy.send_signal(signal.SIGINT)
            spy.communicate()
    return [seconds / count * 1e6 for seconds in used]


def service():
    ways = {"alone": ((), ()), "a second one alone": ((), ()), "memspy attach": ((), ["--probes=jump"]),
            "memspy attach --sample 512k": ((), ["--sample=512k"]), "jemalloc's profiler": (("env", PROFILING), ())}
    rounds = []
    for _ in range(25):
        # The order of starting must favour none.
        names = random.sample(list(ways), len(ways))
        rounds.append(dict(zip(names, request_times([ways[name] for name in names]))))
    table("redis", "CPU for a request", "added")
    for name in ways:
        row(name, f"{statistics.median(times[name] for times in rounds):.2f} us",
            spread(times[name] / times["alone"] - 1 for times in rounds) if name != "alone" else "")


def scale():
    table("load", "time", "memspy's memory", "each", "longest wait in malloc")
    for source, counts, unit in ((HERE.parent / "fixtures/brancher.c", (500000, 5000000), "stacks, with two nodes each"),
                                 (HERE / "workloads/hoard.c", (5000000, 50000000), "live blocks")):
        for count in counts:
            program = built(source, "-D_GNU_SOURCE=", "-include", HERE / "workloads/stall.h")
            began = time.monotonic()
            stall = run(*traced([program, count])).stdout.split()[-1]
            took, used = time.monotonic() - began, report()["capture"]["own_memory_bytes"]
            row(f"{count:,} {unit}", f"{took:.1f} s", f"{used / 2**20:.0f} MiB", f"{used / count:.0f} B", f"{stall} ms")
    for count in (50000000, 500000000):
        (ours,) = medians(traced([*workloads()["churn"], count]), runs=1)
        capture = report()["capture"]
        row(f"{capture['events']:,} events", f"{ours.wall:.1f} s", f"{capture['own_memory_bytes'] / 2**20:.0f} MiB",
            f"{ours.wall / capture['events'] * 1e9:.0f} ns", "")


def standing():
    table("attached to", "memspy's share of a core", "its memory", "its buffers in the target", "recording grows, each snapshot")

    def watch(name, pid):
        with running(MEMSPY, "attach", "--batch", "--interval=5s", "-o", "run.memspy", pid) as spy:
            time.sleep(7.5)
            began, size = cpu_seconds(spy.pid), Path("run.memspy").stat().st_size
            time.sleep(10)
            share, growth = (cpu_seconds(spy.pid) - began) / 10, (Path("run.memspy").stat().st_size - size) / 2
            spy.send_signal(signal.SIGINT)
            spy.wait()
        facts = report()
        row(name, f"{share:.1%}", f"{facts['capture']['own_memory_bytes'] / 2**20:.0f} MiB",
            f"{facts['rss']['memspy_bytes'] / 2**20:.1f} MiB", f"{growth / 1024:.1f} KiB")

    for count in (200, 2000):
        with puppet(f"idle {count}") as target:
            watch(f"{count:,} idle threads", target.pid)
    with redis() as server, running("redis-benchmark", "-s", "redis.sock", "-l", "-r", 100000, "-t", "set,get"):
        watch("redis under load", server.pid)


def breakpoints():
    count = 50000
    many, none = medians(*(traced([*workloads()["churn"], n], "--probes=break") for n in (count, 0)))
    print(f"\nBreak probes add {(many.wall - none.wall) / (2 * count) * 1e6:.0f} us to each allocation or free, at 25 frames.")


def pauses():
    table("target", "longest stop, median", "longest stop, worst")
    for name, setup in (("100 idle threads", ["idle 99"]), ("100 threads, 8 allocating", ["idle 91", "busy 8 100"])):
        with puppet(*setup) as target:
            stops = []
            for _ in range(20):
                run(MEMSPY, "attach", "--duration", "20ms", "-o", "run.memspy", target.pid)
                stops.append(report()["capture"]["longest_stop_ms"])
        row(name, f"{statistics.median(stops):.1f} ms", f"{max(stops):.1f} ms")


def accuracy():
    table("workload", "calls", "from valgrind's", "bytes", "from valgrind's")
    for name, argv in list(workloads().items())[1:4]:
        run(*traced(argv))
        totals = report()["totals"]
        text = run("valgrind", "--undef-value-errors=no", *argv).stderr.replace(",", "")
        calls, size = map(int, re.search(r"usage: (\d+) allocs \d+ frees (\d+) bytes", text).groups())
        row(name, f"{totals['calls']:,}", f"{totals['calls'] / calls - 1:+.4%}", f"{totals['bytes']:,}", f"{totals['bytes'] / size - 1:+.4%}")


SECTIONS = (exact, one_core, stops, sampled, in_target, service, scale, standing, breakpoints, pauses, accuracy)
