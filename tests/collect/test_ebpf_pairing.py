"""Pairing when events are reordered or lost, which a real run cannot be made to show on demand."""

from hypothesis import given
from hypothesis import strategies as st

from ranktrace.collect.ebpf.elf import Symbol, find_functions
from ranktrace.collect.ebpf.pairing import Pairing
from ranktrace.collect.ebpf.probes import Probe

PROBES = [Probe("operator", name, 0, Symbol(name, 0, 1)) for name in ("linear", "matmul")]
# Probe (-1 is an exit) and stack position: linear(matmul()), matmul(), and a linear that stays.
EVENTS = [(0, 900), (1, 800), (-1, 800), (-1, 900), (1, 900), (-1, 900), (0, 900)]
LINES = [
    f"1 1 3 {serial} {10 * serial} {probe} {position}{' 0' * (probe < 0)}".encode()
    for serial, (probe, position) in enumerate(EVENTS, 1)
]
CALLS = {("linear", 10, 40), ("matmul", 20, 30), ("matmul", 50, 60), ("linear", 70, None)}


def pair(lines):
    pairing = Pairing(PROBES, 100)
    calls = [call for line in lines for call in pairing.feed([line], 100)] + pairing.finish(
        {(1, 3): len(LINES)}
    )
    return [(call.probe.name, call.start_ns, call.end_ns) for call in calls], pairing.lost


@given(st.permutations(LINES))
def test_the_order_of_arrival_does_not_matter(lines):
    calls, lost = pair(lines)
    assert (set(calls), len(calls), lost) == (CALLS, len(CALLS), 0)


def test_lost_events_are_counted_and_never_make_a_call_up():
    for mask in range(1 << len(LINES)):
        calls, lost = pair([line for i, line in enumerate(LINES) if not mask >> i & 1])
        assert set(calls) <= CALLS
        assert lost == mask.bit_count()


def test_a_file_that_is_no_whole_elf_has_no_functions(tmp_path):
    for content in (b"", b"INPUT(libnccl.so.2)", b"\x7fELF\x02\x01" + b"\xff" * 100):
        (tmp_path / "libnccl.so").write_bytes(content)
        with (tmp_path / "libnccl.so").open("rb") as file:
            assert find_functions(file.fileno(), ["nccl"]) == []
