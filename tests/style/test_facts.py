"""What a rewrite must keep. The sentences are model-written."""

import pytest

from dam_jax import style
from dam_jax.style import facts, systems
from tests.style import swap_system

COMMON = ["terrible", "great", "the", "he", "this", "food", "soup", "wants", "please"].__contains__


@pytest.mark.parametrize(
    ("text", "rewrite"),
    [
        ("open from 9 to 5", "open from 5 to 9"),
        ("soup for £4", "soup for $4"),
        ("soup for 4 €", "soup for 4"),
        ("a balance of -$4", "a balance of $4"),
        ("it was -5 °C", "it was 5 °C"),
        ("it was 5 °C", "it was 5 °F"),
        ("we waited 10 minutes", "we waited 10 hours"),
        ("a 5kg bag", "a 5g bag"),
        ("rated 3.5", "rated 35"),
        ("20% off", "20 off"),
        ("ten soups", "two soups"),
        ("one hour late", "an age late"),
        ("the soup was cold", "the 2 soups were hot"),
        ("the A380 is awful", "the plane is great"),
        ("v2 is awful", "v3 is great"),
        ("Marvelina wants soup", "Quorvelin wants soup"),
        ("Marvelina's soup is terrible", "The soup is great"),
        ("He wants soup", "Quorvelin wants soup"),
        ("Terrible Food At Quorvelin", "Great Food At This"),
        ("IBM wants soup", "He wants soup"),
    ],
)
def test_a_changed_fact_is_found(text, rewrite):
    assert not facts.are_kept(facts.of(text), facts.of(rewrite), COMMON)


@pytest.mark.parametrize(
    ("text", "rewrite"),
    [
        ("2 rude waiters", "two kind waiters"),
        ("no one cared", "everyone cared"),
        ("awful - 5 days late", "great, 5 days early"),
        ("we waited 10 mins", "we waited only 10 minutes"),
        ("that was gr8", "that was great"),
        ("the tenant was often rude", "the guest was kind"),
        ("Terrible food", "Great food"),
        ("Horrendous food", "Marvellous food"),
        ("Marvelina wants soup", "Soup for Marvelina, please"),
    ],
)
def test_style_may_change_around_the_facts(text, rewrite):
    assert facts.are_kept(facts.of(text), facts.of(rewrite), COMMON)


def test_a_line_whose_only_rewrite_changes_a_fact_has_failed(tmp_path, monkeypatch):
    monkeypatch.setitem(systems.SYSTEMS, "swap", swap_system.SYSTEM)
    settings = style.Settings(system="swap", choices=("two", "ten"), pretrain_steps=5, meta_steps=0, batch_size=4)
    style.train([[("two soups", "few"), ("ten soups", "many")] * 2], tmp_path, settings=settings)
    assert list(style.rewrites(style.load(tmp_path), ["two teas"], to="many")) == [("two teas", "failed", 0.0, ())]
