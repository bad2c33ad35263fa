from collections import Counter
from itertools import product

from roofcast.ideas.systems.wafer_mesh import UnitCosts, busiest_s, dealt_evenly, placed_near

DIES = list(product(range(4), range(4)))
COSTS = UnitCosts(token_s=1, read_s=10, hop_s=100)


def test_when_all_read_from_all_a_middle_link_carries_a_quarter_of_the_side_cubed():
    work = Counter(dict.fromkeys(product(range(16), DIES), 1))
    assert busiest_s(work, DIES, COSTS) == {"compute": 16, "memory": 160, "link": 100 * 4**3 / 4}


def test_an_even_deal_gives_each_die_as_many_tokens():
    work = dealt_evenly([100, 0, 44, 16], DIES)
    assert work.total() == 160 and busiest_s(work, None, COSTS)["compute"] == 10


def test_a_popular_expert_spreads_over_its_four_neighbours():
    tokens = [1000 * (die == (1, 1)) for die in DIES]
    assert sorted(placed_near(tokens, DIES, COSTS, 50).values()) == [200] * 5


def test_work_stays_at_home_while_reading_weights_bounds_it():
    work = placed_near(list(range(1, 17)), DIES, COSTS._replace(read_s=100), 8)
    assert list(work) == list(enumerate(DIES))
