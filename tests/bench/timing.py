"""What the sections of the benchmark share: programs to measure, a stopwatch and tables."""
import contextlib
import json
import os
import statistics
import subprocess as sp
import sys
import time
from collections import namedtuple
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMSPY = str(Path(sys.argv[1]).resolve())
ENVIRONMENT = os.environ | {"PYTHONMALLOC": "malloc", "PYTHONHASHSEED": "0", "CPATH": str(HERE.parent / "corpus")}
Cost = namedtuple("Cost", "wall cpu mib")


def run(*argv, check=True):
    return sp.run([str(a) for a in argv], check=check, stdin=sp.DEVNULL, capture_output=True, text=True, env=ENVIRONMENT)


def start(*argv, **streams):
    streams = {"stdin": sp.DEVNULL, "stdout": sp.DEVNULL, "stderr": sp.DEVNULL} | streams
    return sp.Popen([str(a) for a in argv], env=ENVIRONMENT, text=True, **streams)


@contextlib.contextmanager
def running(*argv, **streams):
    with start(*argv, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, command, began=0):
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise sp.CalledProcessError(process.returncode, command)
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def cost(command):
    began = time.monotonic()
    return finish(start(*command), command, began)


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)


def medians(*commands, runs=3):
    """The Cost of each command with all that it starts; memory is that of the largest process."""
    rounds = [[cost(command) for command in commands] for _ in range(runs)]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*rounds)]


def additions(base, *commands, runs):
    """The Cost of `base`, then the median time that each command adds to it within a round, with its memory."""
    rounds = []
    for _ in range(runs):
        # The machine's speed drifts, so `base` runs before and after each of the others.
        plain = [cost(base)]
        added = []
        for command in commands:
            spent = cost(command)
            plain.append(cost(base))
            wall, cpu, _ = map(statistics.mean, zip(*plain[-2:]))
            added.append(Cost(spent.wall - wall, spent.cpu - cpu, spent.mib))
        rounds.append([plain[0], *added])
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*rounds)]


def on_core(core, *argv):
    return ["taskset", "-c", core, *argv]


def side_by_side(*commands):
    """Runs them at once, so that the machine's drift hits all alike. Gives the processor time of each, less memspy's own."""
    times = []
    for command, process in [(command, start(*command)) for command in commands]:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        own = cpu_seconds(process.pid) if MEMSPY in command else 0
        times.append(finish(process, command).cpu - own)
    return times


def built(source, *options):
    out = Path(source.stem + "".join(Path(option).stem for option in options)).resolve()
    if not out.exists():
        compiler = ("rustc", "-O", "-g") if source.suffix == ".rs" else ("cc", "-O2", "-g", "-pthread")
        run(*compiler, source, "-o", out, *options)
    return out


def workloads():
    folder = HERE / "workloads"
    # Debian's own compiler: heaptrack 1.4 does not come through a run of GCC 16's.
    gcc = "x86_64-linux-gnu-gcc"
    run(gcc, "-E", HERE.parent / "fixtures/puppet.c", "-o", "puppet.i")
    return {
        "churn": [built(folder / "churn.c")],
        "python": ["/usr/bin/python3", folder / "parse.py"],
        "sqlite": ["sqlite3", ":memory:", f".read {folder / 'index.sql'}"],
        "lua": ["lua5.4", folder / "trees.lua"],
        "gcc": [run(gcc, "-print-prog-name=cc1").stdout.strip(), "-quiet", "-fpreprocessed", "-O2", "-g", "puppet.i", "-o", "puppet.s"],
        "perl": ["perl", folder / "tables.pl"],
        "clang-format": ["clang-format-22", *sorted((HERE.parent / "corpus").glob("*.c"))],
        "rust": [built(folder / "words.rs")],
        "two threads": [built(folder / "handover.c")],
        "node": ["node", folder / "buffers.js"],
    }


def traced(argv, *options):
    return [MEMSPY, "run", "--batch", "-o", "run.memspy", *options, "--", *argv]


def report():
    return json.loads(run(MEMSPY, "report", "--format", "json", "--top", "1", "run.memspy").stdout)


def wait_until(condition):
    limit = time.monotonic() + 60
    while not condition():
        if time.monotonic() > limit:
            raise TimeoutError(condition)
        time.sleep(0.002)


@contextlib.contextmanager
def redis(*prefix, socket="redis.sock", options=()):
    with running(*prefix, "redis-server", "--port", 0, "--unixsocket", socket, "--save", "", *options) as server:
        wait_until(lambda: run("redis-cli", "-s", socket, "ping", check=False).stdout == "PONG\n")
        yield server


@contextlib.contextmanager
def puppet(*commands, options=()):
    with running(built(HERE.parent / "fixtures/puppet.c", *options), stdin=sp.PIPE, stdout=sp.PIPE) as target:
        target.stdout.readline()
        for line in commands:
            print(line, file=target.stdin, flush=True)
            target.stdout.readline()
        yield target


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*heads):
    print()
    row(*heads)
    row(*["---"] * len(heads))
