"""Timing of function calls and whole processes."""

import subprocess
import sys
import time
from typing import NamedTuple

# Other installed plugins would add their own import times.
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "detgate"]
# A child process inherits its parent's peak memory, so the command is started from this small script.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
kilobytes = usage.ru_maxrss / 1024 if sys.platform == "darwin" else usage.ru_maxrss
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, kilobytes / 1024)
sys.exit(exit_code)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.megabytes:,.0f} MB"


def time_call(repeats, function):
    """Return the minimum duration of `repeats` calls of `function`, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def time_process(command, directory, repeats=1, exit_codes=(0,)):
    """Return the minimum wall time of `repeats` runs of `command`, and the last standard output."""

    def run_command():
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if process.returncode not in exit_codes:
            raise RuntimeError(process.stdout + process.stderr)
        return process.stdout

    return time_call(repeats, run_command)


def measure_process(command, directory):
    """Return the wall time, CPU time and peak memory of one run of `command`."""
    _, output = time_process([sys.executable, "-c", _MEASURE_SCRIPT, *command], directory)
    return ResourceUsage(*map(float, output.split()))
