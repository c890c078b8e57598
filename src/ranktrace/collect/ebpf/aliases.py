"""Names of our own for functions that share theirs.

`torch.matmul` and `Tensor.matmul` are two functions with one symbol name. Given the address of the
second, bpftrace looks up its name and then probes the first. Its symbol library also reads a
separate symbol file from under $BCC_SYMFS, so we write one in which each has a name to itself.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ranktrace.collect.ebpf.elf import SECTION, SYMBOL, Symbol, read_section
from ranktrace.collect.ebpf.probes import Probe

_BUILD_ID = b".note.gnu.build-id"
_HEADER_BYTES = 64
_GLOBAL_FUNCTION = 0x12


def alias(symbol: Symbol) -> str:
    return f"ranktrace_{symbol.address:x}"


def write_symbol_files(probes: Sequence[Probe], root: Path) -> None:
    by_file = defaultdict(list)
    for probe in probes:
        if probe.symbol.shares_name:
            by_file[probe.descriptor].append(probe.symbol)
    for descriptor, symbols in by_file.items():
        path = root / f"proc/self/fd/{descriptor}"
        path.parent.mkdir(parents=True, exist_ok=True)
        # It is accepted only with the library's own build id.
        path.write_bytes(_symbol_file(symbols, read_section(descriptor, _BUILD_ID)))


def _symbol_file(symbols: Sequence[Symbol], build_id: bytes) -> bytes:
    strings = b"\0" + _BUILD_ID + b"\0"
    table = bytes(SYMBOL.itemsize)
    for symbol in symbols:
        entry = (len(strings), _GLOBAL_FUNCTION, 0, 1, symbol.address, symbol.size)
        table += struct.pack("<IBBHQQ", *entry)
        strings += alias(symbol).encode() + b"\0"
    # Name, type, content, linked section, entry size: none, strings, symbols, note.
    sections = [(0, 0, b"", 0, 0), (0, 3, strings, 0, 0), (0, 2, table, 1, SYMBOL.itemsize)]
    sections.append((1, 7, build_id, 0, 0))
    start = _HEADER_BYTES + len(sections) * SECTION.size
    headers = body = b""
    for name, kind, content, link, entry_size in sections:
        offset = start + len(body)
        headers += SECTION.pack(name, kind, 0, 0, offset, len(content), link, 0, 4, entry_size)
        body += content + bytes(-len(content) % 8)
    header = struct.pack(
        "<16sHHIQQQIHHHHHH",
        *(b"\x7fELF\x02\x01\x01", 3, 0, 1),  # a shared object, for no machine in particular
        *(0, 0, _HEADER_BYTES, 0),  # only a section table follows
        *(_HEADER_BYTES, 0, 0, SECTION.size, len(sections), 1),
    )
    return header + headers + body
