"""What NVIDIA's management library says about this node's GPUs."""

from ranktrace.collect.nvml.collector import NvmlCollector
from ranktrace.collect.nvml.driver import Gpus, describe_gpus

__all__ = ["Gpus", "NvmlCollector", "describe_gpus"]
