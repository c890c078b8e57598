"""Which GPU a worker uses. CUDA numbers devices for each process, so only a UUID is trusted."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ranktrace.collect.nvml.device import Device


def by_uuid(devices: Sequence[Device], uuid: str) -> Device | None:
    """CUDA accepts any unique start of a UUID, and torch gives one without its prefix."""
    start = _bare(uuid)
    matches = [device for device in devices if _bare(device.uuid).startswith(start)]
    return matches[0] if start and len(matches) == 1 else None


def candidates(
    devices: Sequence[Device], environment: Mapping[str, str], all_answer: bool
) -> list[Device]:
    """The devices that a process with this environment could be using."""
    cards = [device for device in devices if not device.is_instance]
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return cards
    # NVML counts along the PCI bus. CUDA puts the fastest first, which is the same for like cards.
    same_order = all_answer and (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({card.name for card in cards}) == 1
    )
    visible = []
    for entry in map(str.strip, listed.split(",")):
        device = None
        if entry.isdecimal():
            if not same_order:
                return cards
            device = cards[int(entry)] if int(entry) < len(cards) else None
        elif entry.startswith(("GPU-", "MIG-")):
            device = by_uuid(devices, entry)
        if device is None:  # CUDA ignores an invalid entry and all after it
            break
        visible.append(device)
    return visible


def _bare(uuid: str) -> str:
    # Old drivers name an instance MIG-GPU-<the card's UUID>/<number>/<number>.
    return re.sub(r"^(MIG-|GPU-)+|/.*", "", uuid.strip()).lower()
