"""What collectors see from beside the workers."""

from ranktrace.tables.schema import FLOAT, HOST, INT, WORD, Table

GPU_SAMPLES = Table(
    "gpu_samples",
    {
        "rank": INT,
        "host": HOST,
        "device": INT,
        "time_ns": INT,
        "utilization_pct": FLOAT,
        "memory_used_gb": FLOAT,
        "process_memory_gb": FLOAT,
        "power_w": FLOAT,
        "temperature_c": FLOAT,
        "throttle_reasons": WORD,
    },
)
