"""What `run auto` learns from a table before it builds a bank: its variants and its facts."""

import numpy as np
import pytest

from memcap_ray.data.dataset import Example
from memcap_ray.evaluation.truth import binomial_interval
from memcap_ray.pipeline import variants
from memcap_ray.pipeline.fact_finding import find_facts


def example(row, caption, group=None, **facts):
    return Example(f"id{row}", "", f"hash{row}", [caption], "train", facts=facts, group=group)


def vectors(count):
    return np.random.default_rng(0).standard_normal((count, 32))


def groups(examples, images):
    named = {}
    for grouped in variants.grouped(examples, images):
        named.setdefault(grouped.group, []).append(int(grouped.id[2:]))
    return sorted(rows for name, rows in named.items() if name)


@pytest.mark.parametrize("compared_together", [4000, 10])
def test_near_duplicates_and_listings_that_differ_in_a_colour_are_one_item(monkeypatch, compared_together):
    monkeypatch.setattr(variants, "_COMPARED_TOGETHER", compared_together)
    captions, images = [f"Item {row}, white. It is easy to keep clean." for row in range(40)], vectors(40)
    captions[3:6] = [f"Desk, {colour}. Cables stay out of sight at the back." for colour in ("white", "red", "oak")]
    images[4:6] = images[3] + 0.5 * images[4:6]
    images[21] = images[20] + 0.05 * images[21]
    assert groups([example(row, caption) for row, caption in enumerate(captions)], images) == [[3, 4, 5], [20, 21]]


def test_a_group_column_is_trusted_with_the_variants_and_joined_by_near_duplicates():
    images = vectors(12)
    images[2] = images[1]
    examples = [example(row, "Desk. Cables stay out of sight at the back.", group=f"g{row // 2}") for row in range(4)]
    examples += [example(row, f"Lamp number {row}") for row in range(4, 12)]
    assert groups(examples, images) == [[0, 1, 2, 3]]


def test_a_column_is_a_fact_only_if_its_own_rows_caption_says_it():
    examples = [
        example(
            row,
            title := f"Acme {['Red', 'Blue', 'Green'][row % 3]} Mug, new or used",
            colour=["red", "blue", "green"][row % 3],
            brand="Acme",
            state=["new", "used"][row // 15],
            title=title,
            stock=str(row),
        )
        for row in range(30)
    ]
    assert [fact.name for fact in find_facts(examples, vectors(30), are_named=False)] == ["brand", "colour"]
    assert {fact.name: fact.share for fact in find_facts(examples, vectors(30), are_named=True)}["stock"] == 0


def test_the_lower_bound_is_the_exact_binomial_one():
    assert binomial_interval(59, 59, tail=0.05) == pytest.approx((0.05 ** (1 / 59), 1))
    assert binomial_interval(8, 10) == pytest.approx((0.4439, 0.9748), abs=1e-4)
