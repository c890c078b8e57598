"""Whether there is a driver, and which GPUs it has."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pynvml

_CONTROL_DEVICE = Path("/dev/nvidiactl")
_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Gpus:
    status: Literal["ok", "no_driver", "broken_driver"]
    driver_version: str | None = None
    names: tuple[str, ...] = ()  # in nvidia-smi's order, whatever CUDA_VISIBLE_DEVICES says
    reason: str | None = None  # with the mend; set whenever `names` is empty


def describe_gpus() -> Gpus:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return _why_not(error)
    try:
        version = pynvml.nvmlSystemGetDriverVersion()
        names = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError_NoPermission):  # allotted to another job
                names.append(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError as error:
        return _why_not(error)
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    none = "the NVIDIA driver shows no GPU: ask the scheduler or the container runtime for one"
    return Gpus("ok", version, tuple(names), None if names else none)


def _why_not(error: pynvml.NVMLError) -> Gpus:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        broken = _CONTROL_DEVICE.exists()
        mend = "install libnvidia-ml.so.1, or give the container the driver's `utility` capability"
    elif error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        broken = _has_nvidia_card()  # login nodes often have the libraries and no card
        mend = "load the nvidia kernel module, or start the container with --gpus"
    elif error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        broken, mend = True, "reboot, so that the kernel module matches the upgraded libraries"
    else:
        broken, mend = True, "look at nvidia-smi and at the Xid lines of dmesg"
    if broken:
        return Gpus("broken_driver", reason=f"the NVIDIA driver does not work ({error}): {mend}")
    return Gpus(
        "no_driver",
        reason="there is no NVIDIA driver here: use a GPU node, and start a container with --gpus",
    )


def _has_nvidia_card() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            is_display = (device / "class").read_text().startswith("0x03")
            if is_display and (device / "vendor").read_text().strip() == "0x10de":
                return True
    return False
