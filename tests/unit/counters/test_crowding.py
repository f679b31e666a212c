"""How much garbage a device has room for."""

import pytest

from leakmagic import libraries
from leakmagic.counters.crowding import crowding
from leakmagic.heap.kinds import Adapter

MB, GB = 2**20, 2**30


class Card(Adapter):
    used = 0

    def __init__(self, size):
        self.size = size

    def allocated(self, in_use):
        return {"card:0": self.used}

    def device_memory(self):
        return {"card:0": (self.used, self.used, self.size - self.used)}


@pytest.fixture
def card(monkeypatch):
    card, loaded = Card(16 * GB), libraries.loaded
    monkeypatch.setattr(libraries, "loaded", lambda only="": [*loaded(only), card])
    return card


def test_room_for_garbage_on_a_device(card):
    for card.size, room in [(80 * GB, 256 * MB), (GB, 32 * MB)]:
        card.used = 0
        is_crowded = crowding(["cpu"])
        assert [is_crowded() for card.used in (room, room + 1)] == [False, True]
    assert crowding(["cpu", "unread:0"])()
