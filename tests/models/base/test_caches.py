import weakref

from roofcast.models.base.caches import cached_by_identity


class Box:
    def __init__(self, value):
        self.value = value


def test_a_cache_by_identity_confuses_no_objects_and_lets_old_ones_go():
    calls = []

    @cached_by_identity
    def doubled(box):
        calls.append(box.value)
        return 2 * box.value

    first = Box(7)
    assert (doubled(first), doubled(first), calls) == (14, 14, [7])
    first = weakref.ref(first)
    # Python would give each of these the address of the last, if the cache let that go at once.
    assert [doubled(Box(value)) for value in range(1000)] == list(range(0, 2000, 2))
    assert first() is None
