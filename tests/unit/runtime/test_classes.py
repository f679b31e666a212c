"""Reading an object's attributes without changing the object."""

import pytest

from leakmagic.runtime.classes import attributes
from leakmagic.runtime.interpreter import referents


@pytest.mark.parametrize("make", [lambda: lambda: None, ValueError])
def test_asking_for_attributes_gives_no_object_an_empty_dict_that_it_shows_the_collector(make):
    obj = make()
    before = list(map(id, referents(obj)))

    assert attributes(obj) == {}
    assert list(map(id, referents(obj))) == before
