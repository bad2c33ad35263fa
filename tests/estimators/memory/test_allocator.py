import itertools

from hypothesis import given
from hypothesis import strategies as st

from roofcast.estimators.memory.allocator import CachingAllocator

MIB = 2**20


def after(*sizes):
    allocator = CachingAllocator()
    for size in sizes:
        allocator.allocate(size)
    return allocator.allocated_bytes, allocator.reserved_bytes


def test_sizes_follow_pytorchs_rules():
    assert after(1) == (512, 2 * MIB)
    assert after(MIB, MIB, 1) == (2 * MIB + 512, 4 * MIB)
    assert after(MIB + 1) == (MIB + 512, 20 * MIB)
    assert after(11 * MIB) == (12 * MIB, 12 * MIB)  # a remainder of 1 MiB is not split off
    assert after(21 * MIB - 512) == (21 * MIB - 512, 22 * MIB)


def test_only_whole_segments_go_back_and_only_when_memory_is_short():
    for capacity, reserved in ((1000, 130), (100, 90)):
        allocator = CachingAllocator(capacity * MIB)
        allocator.allocate(2 * MIB)
        allocator.free(allocator.allocate(40 * MIB))
        allocator.allocate(70 * MIB)
        assert allocator.reserved_bytes == reserved * MIB


def test_free_blocks_of_two_segments_never_merge():
    allocator = CachingAllocator()
    for block in [allocator.allocate(40 * MIB), allocator.allocate(40 * MIB)]:
        allocator.free(block)
    allocator.allocate(80 * MIB)
    assert allocator.reserved_bytes == 160 * MIB


@given(st.lists(st.tuples(st.integers(1, 30 * MIB), st.booleans()), max_size=60))
def test_blocks_never_overlap_and_freed_ones_merge_again(requests):
    allocator, live = CachingAllocator(capacity_bytes=0), []
    for size, frees in requests:
        live.append(allocator.allocate(size))
        assert live[-1].size_bytes >= size
        if frees:
            allocator.free(live.pop(size % len(live)))
        spans = sorted((block.address, block.address + block.size_bytes) for block in live)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert allocator.allocated_bytes == sum(end - start for start, end in spans)
    for block in live:
        allocator.free(block)
    allocator.allocate(100 * MIB)
    assert allocator.reserved_bytes == 100 * MIB
