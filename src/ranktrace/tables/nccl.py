"""What NCCL, its tests and PyTorch's watchdog write to logs."""

from ranktrace.tables.schema import (
    BOOL,
    COMMUNICATOR,
    FILE,
    FLOAT,
    HOST,
    INT,
    PROCESS,
    TEXT,
    WORD,
    Table,
)

# One row per message. The typed fields are filled where the message has them.
NCCL_DEBUG_EVIDENCE = Table(
    "nccl_debug_evidence",
    {
        # coll_info is a COLL line, collective a TRACE build's launch line, tuning a decision.
        "kind": WORD,
        "ordinal": INT,  # position among the messages of its file
        "host": HOST,
        "rank": INT,
        "evidence": TEXT,
        "level": WORD,
        "pid": PROCESS,
        "tid": PROCESS,
        "device": INT,
        "torn": BOOL,
        "comm": COMMUNICATOR,  # an address: means something only with host and pid
        "op": WORD,
        "dtype": WORD,
        "count": INT,
        "bytes": INT,
        "nranks": INT,
        "root": INT,  # within the communicator; the peer of a send or recv
        "algorithm": WORD,
        "protocol": WORD,
        "channels": INT,
        "transport": TEXT,
        "file": FILE,
    },
)

# One row per rank and communicator.
COMMUNICATORS = Table(
    "communicators",
    {
        "communicator": COMMUNICATOR,  # equal on all its ranks, where the log allows
        "comm": COMMUNICATOR,
        "rank": INT,
        "comm_rank": INT,
        "nranks": INT,
        "host": HOST,
        "pid": PROCESS,
        "device": INT,
        "ordinal": INT,  # of its Init line: an address can be used again
        "transport": TEXT,  # the kinds that its links use, sorted and joined by +
        "file": FILE,
    },
)

# One row per distinct report, however often the log repeats it.
WATCHDOG_EVENTS = Table(
    "watchdog_events",
    {
        "kind": WORD,  # timeout, progress, dump_signal, stuck, desync or fingerprint
        "rank": INT,
        "group": TEXT,
        "group_rank": INT,
        "seq": INT,
        "op": WORD,
        "numel_in": INT,
        "numel_out": INT,
        "timeout_ms": INT,
        "last_enqueued": INT,
        "last_completed": INT,
        "mentions": INT,
        "evidence": TEXT,
        "file": FILE,
    },
)

# One row per printed row and placement, with the figures as printed.
NCCL_TESTS = Table(
    "nccl_tests",
    {
        "test": INT,  # which run within the file, from 0
        "program": TEXT,
        "op": WORD,
        "dtype": WORD,
        "bytes": INT,
        "count": INT,
        "nranks": INT,
        "placement": WORD,  # out_of_place or in_place
        "time_us": FLOAT,
        "algbw_gb_s": FLOAT,
        "busbw_gb_s": FLOAT,
        "wrong": INT,
        "reported_avg_busbw_gb_s": FLOAT,
        "file": FILE,
    },
)
