"""Nsight Systems. `start_ns` is what `nsys stats` prints: time since the capture began."""

from ranktrace.tables.schema import BOOL, FILE, HOST, INT, PROCESS, RANGE, TEXT, Table

NSYS_KERNEL_SUMMARY = Table(
    "nsys_kernel_summary",
    {
        "device": INT,
        "start_ns": INT,
        "duration_ns": INT,
        "kernel_name": TEXT,
        "rank": INT,
        "unix_ns": INT,  # the start as Unix time, where the input gives the origin
        "file": FILE,
    },
)

NVTX_RANGE_SUMMARY = Table(
    "nvtx_range_summary",
    {
        "range": RANGE,  # without its domain
        "start_ns": INT,
        "duration_ns": INT,
        "projected": BOOL,  # true: the span of the GPU work that the range launched
        "domain": RANGE,
        "rank": INT,
        "host": HOST,
        "pid": PROCESS,
        "tid": PROCESS,
        "unix_ns": INT,
        "file": FILE,
    },
)
