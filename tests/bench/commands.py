"""How long the user waits: for each command, export and key."""
import json
import statistics
import subprocess as sp
import time
from pathlib import Path

from timing import HERE, MEMSPY, Cost, built, cost, cpu_seconds, medians, redis, report, row, run, running, table, traced, wait_until, workloads

FORMATS = ("text", "json", "pprof", "folded", "flamegraph", "html", "massif", "jeprof", "trace")
TMUX = ("tmux", "-f", "/dev/null", "-u", "-S", "tmux.sock")


def reports():
    ours, peer = medians(traced(["true"]), ["heaptrack", "-o", "peer", "/bin/true"], runs=9)
    print(f"\n`memspy run true` takes {ours.wall * 1000:.0f} ms, and heaptrack {peer.wall * 1000:.0f} ms.")
    programs = {"ls": ["ls"], "python": workloads()["python"], "a million stacks": [built(HERE.parent / "fixtures/brancher.c"), 1000000]}
    columns = []
    for index, argv in enumerate(programs.values()):
        run(*traced(argv))
        run("heaptrack", "-o", f"peer{index}", *argv)
        commands = {f"report --format {name}": [MEMSPY, "report", "--by=total", "--format", name, "run.memspy"] for name in FORMATS}
        commands["diff"] = [MEMSPY, "diff", "run.memspy", "./run.memspy"]
        commands["heaptrack_print"] = ["heaptrack_print", next(Path().glob(f"peer{index}.*z*"))]
        commands["heaptrack_print --diff"] = [*commands["heaptrack_print"], "--diff", commands["heaptrack_print"][1]]
        columns.append(medians(*commands.values()))
    table("command", *programs)
    for name, *costs in zip(commands, *columns):
        row(name, *(f"{spent.wall * 1000:.0f} ms" for spent in costs))


def readings():
    table("1 GiB heap", "snapshot takes", "of that, reading", "its memory")
    for allocator, options in (("glibc", ()), ("jemalloc", ("-ljemalloc",))):
        for size in (128, 16000):
            with running(built(HERE / "workloads/hoard.c", *options), 2**30 // size, size, "wait", stdout=sp.PIPE) as target:
                target.stdout.readline()
                (spent,) = medians([MEMSPY, "snapshot", target.pid])
                reading = json.loads(run(MEMSPY, "snapshot", "--format=json", target.pid).stdout)["rss"]["reading_ms"]
            row(f"{allocator}, blocks of {size} B", f"{spent.wall * 1000:.0f} ms", f"{reading:.0f} ms", f"{spent.mib:.0f} MiB")


def scan_cost(command, runs):
    """The median Cost of a command that scans once, and its median pause with the range."""
    costs, pauses = zip(*((cost(command), report()["leaks"]["pause_ms"]) for _ in range(runs)))
    return Cost(*map(statistics.median, zip(*costs))), f"{statistics.median(pauses):.0f} ms ({min(pauses):.0f} to {max(pauses):.0f})"


def scans():
    table("heap", "RSS", "pause after an attach", "whole command", "its memory", "pause if recorded from the start")

    def scan(name, pid, argv=None):
        spent, pause = scan_cost([MEMSPY, "attach", "--batch", "--leaks", "--duration=10ms", "-o", "run.memspy", pid], 5)
        rss = report()["rss"]["program_bytes"]
        row(name, f"{rss / 2**30:.2f} GiB", pause, f"{spent.wall:.1f} s", f"{spent.mib:.0f} MiB", scan_cost(traced(argv, "--leaks"), 3)[1] if argv else "")

    with redis(options=("--enable-debug-command", "yes")) as server:
        run("redis-cli", "-s", "redis.sock", "debug", "populate", 9600000, "key", 20)
        scan("redis, 9.6 million keys", server.pid)
    hoard, scatter, jumble = (built(HERE / f"workloads/{name}.c") for name in ("hoard", "scatter", "jumble"))
    table_of_lists = "import signal; d = {str(i): [i, i / 2, f'x{i}'] for i in range(3000000)}; print(flush=True); signal.pause()"
    programs = {"python, 3 million lists in a dict": ["/usr/bin/python3", "-c", table_of_lists]}
    programs |= {f"blocks of {size} B in a list": [hoard, 2**30 // ((size + 23) // 16 * 16), size] for size in (16000, 128, 56, 24)}
    programs |= {f"blocks of {size} B with {links} random pointers": [scatter, 2**30 // (size + 16), size, links] for size, links in ((128, 2), (32, 2), (512, 64))}
    programs |= {f"blocks of 8 to 120 B, a quarter freed in {order} order": [jumble, 2**30 // 80, 120, order] for order in ("address", "random")}
    programs["untouched blocks of 256 KiB"] = [scatter, 4096, 2**18, 0]
    for name, argv in programs.items():
        with running(*argv, "wait", stdout=sp.PIPE) as target:
            target.stdout.readline()
            scan(name, target.pid, argv if argv[0] in (hoard, scatter, jumble) else None)


def until_shown(text, *command):
    """Milliseconds from a tmux command until the screen has the text, tmux's own time included."""
    began = time.monotonic()
    run(*TMUX, *command)
    wait_until(lambda: text in run(*TMUX, "capture-pane", "-p").stdout)
    return (time.monotonic() - began) * 1000


def press(key, text):
    time.sleep(0.3)
    return until_shown(text, "send-keys", key)


def dashboard():
    table("dashboard", "takes")
    with running(*TMUX, "-D"), redis() as server:
        wait_until(Path("tmux.sock").exists)
        window = ("new-session", "-d", "-x", 80, "-y", 24)
        row("first screen after attaching to redis", f"{until_shown('live blocks', *window, MEMSPY, 'attach', '-o', 'run.memspy', server.pid):.0f} ms")
        spy = int(run(*TMUX, "display", "-p", "#{pane_pid}").stdout)
        time.sleep(2)
        began = cpu_seconds(spy)
        time.sleep(5)
        row("share of a core while redis is idle", f"{(cpu_seconds(spy) - began) / 5:.1%}")
        run(*TMUX, "send-keys", "q")
        wait_until(lambda: run(*TMUX, "has-session", check=False).returncode)
        run(*traced([built(HERE.parent / "fixtures/brancher.c"), 1000000, "keep"], "--interval=500ms"))
        row("`view` opens a million stacks", f"{until_shown('TOP SITES', *window, MEMSPY, 'view', 'run.memspy'):.0f} ms")
        keys = (("2", "sites by"), (">", None), ("t", "WHAT CALLS IT"), ("t", "WHAT IT CALLS"), ("t", "The top 500"), ("3", "GROWTH/MIN"),
                ("4", "COMMITTED"), ("1", "TOP SITES"))
        rounds = [[press(key, text or order) for key, text in keys] for order in ("allocated in all", "number of allocations", "largest block")]
        for (key, text), times in zip(keys, zip(*rounds)):
            row(f"key `{key}` there, until \"{text or 'the next order'}\"", f"{statistics.median(times):.0f} ms (at most {max(times):.0f})")
        until_shown("TOP SITES", "respawn-window", "-k", MEMSPY, "view", "run.memspy")
        run(*TMUX, "send-keys", "2")
        wait_until(lambda: "sites by" in run(*TMUX, "capture-pane", "-p").stdout)
        row("key `t` straight after the first `2`, until the tree or its progress", f"{until_shown(' tree', 'send-keys', 't'):.0f} ms")


SECTIONS = (reports, readings, scans, dashboard)
