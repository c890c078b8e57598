"""Entry-to-exit spans of NCCL, Gloo, CUDA and torch calls, through bpftrace's uprobes."""

from ranktrace.collect.ebpf.bpftrace import availability
from ranktrace.collect.ebpf.collector import EbpfCollector

__all__ = ["EbpfCollector", "availability"]
