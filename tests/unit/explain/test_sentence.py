"""Sentences are built from a template, the noun for a run and the period."""

import pytest

from leakmagic.explain.advice import RULES
from leakmagic.explain.sentence import Sentence
from leakmagic.units import spell_rate


@pytest.mark.parametrize(
    ("template", "noun", "period", "text"),
    [
        ("{a_run} leaves a thread running", "run", 1, "each run leaves a thread running"),
        ("{a_run} leaves a thread running", "step", 3, "one step in 3 leaves a thread running"),
        ("it gains a hook {each_run}", "second", 1, "it gains a hook each second"),
        ("it gains a hook {each_run}", "step", 1200, "it gains a hook every 1,200 steps"),
        ("each {run}'s graph stays until it runs", "step", 3, "each step's graph stays until it runs"),
    ],
)
def test_sentence_takes_the_noun_and_the_period(template, noun, period, text):
    assert Sentence(template).spell(noun, period) == text


def test_users_names_are_left_as_they_are():
    holder = "stats['each run, per run, 3 runs, {run}']"

    assert Sentence("{holder} grows {each_run}", {"holder": holder}).spell("step", 3) == f"{holder} grows every 3 steps"


def test_rate_takes_the_noun():
    rates = [spell_rate(2, "item", "step"), spell_rate(0.25, "item", "step"), spell_rate(1, "key", "run", 3)]

    assert rates == ["2 more items each step", "1 more item every 4 steps", "3 more keys every 3 runs"]


def test_each_rule_has_an_id_of_its_own():
    assert len({rule.id for rule in RULES}) == len(RULES)


def test_no_rule_spells_out_the_noun_for_a_run():
    texts = [text for rule in RULES for text in (rule.summary, rule.advice, rule.alternative)]

    assert [text for text in texts if "each run" in text or "per run" in text] == []
