"""What this process may use of the machine. Free of torch."""

import os
import shutil
import sys
from contextlib import suppress
from math import ceil
from pathlib import Path

from lmkiln.errors import UserError, unknown

DEVICES = ("auto", "cpu", "cuda", "mps")
MAX_THREADS = 256
_CGROUPS = Path("/sys/fs/cgroup")


def check_device(device: str) -> str:
    kind, _, number = device.partition(":")
    if kind not in DEVICES or (number and not (kind == "cuda" and number.isdigit())):
        raise unknown("device", device, DEVICES)
    return device


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/proc/driver/nvidia/version").exists()


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return usable_cores()
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise UserError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    return threads


def usable_cores() -> int:
    """The cores that affinity and container limits allow. Past four, hyperthreads are left out."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    count = len(allowed)
    if count > 4:
        try:
            topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
            physical = len({Path(topology.format(cpu)).read_text() for cpu in allowed})
        except OSError:
            import psutil

            physical = min(count, psutil.cpu_count(logical=False) or count)
        count = max(4, physical)
    quotas = _limits("cpu.max") + _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min([count, MAX_THREADS, *(ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """Bytes of main memory, within any container limit."""
    import psutil

    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return int(min([psutil.virtual_memory().total, *(limit for (limit,) in limits)]))


def _limits(*files: str) -> list[list[int]]:
    """The numbers in these files, for each control group above this process that sets them."""
    groups = [Path()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            groups += [own, *own.parents]
    found = []
    for group in set(groups):
        with suppress(OSError, ValueError):  # "max" means no limit, as does -1
            paths = [_CGROUPS / Path(file).parent / group / Path(file).name for file in files]
            numbers = [int(word) for path in paths for word in path.read_text().split()]
            if numbers and numbers[0] > 0:
                found.append(numbers)
    return found


def peak_memory() -> int:
    """The most main memory that this process has held, in bytes."""
    with suppress(OSError, IndexError):  # Linux's other counter starts from the parent process's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
