import random

import pytest

from stretto.cli.report.runs import Curve, Marks


def curve_of(values):
    curve = Curve()
    for index, value in enumerate(values):
        curve.add((index, 0, 0, 0), value)
    return curve


@pytest.mark.parametrize("count", [1, 2, 3, 1999])
def test_a_short_curve_stays_whole_where_it_is_flat_too(count):
    values = random.Random(0).choices([1.0, 2.0, 3.0], k=count)
    assert [value for _, value in curve_of(values).points()] == values


@pytest.mark.parametrize("count", [2000, 4001, 100_003])
def test_a_long_curve_keeps_its_ends_and_every_lone_spike(count):
    generator = random.Random(count)
    values = [generator.random() for _ in range(count)]
    spikes = range(17, count, count // 40)
    for index in spikes:
        values[index] = generator.choice([-1, 1]) * generator.uniform(5, 9)
    kept = {position[0]: value for position, value in curve_of(values).points()}
    assert len(kept) <= 2002 and list(kept) == sorted(kept)
    assert kept.keys() >= {0, count - 1, *spikes}
    assert all(values[index] == value for index, value in kept.items())


def test_the_trend_is_the_mean_of_all_points_not_of_the_extremes():
    trend = curve_of([8.0, 0, 0, 0, 0, 0, 0, 0] * 4096).trend()
    assert 50 <= len(trend) <= 100 and {value for _, value in trend} == {1.0}


def test_crowded_marks_merge_but_keep_their_count_and_a_lone_one():
    marks = Marks()
    for batch in [*range(50_000), 900_000]:
        marks.add((batch, 0, 0, 0))
    counted = marks.counted()
    assert len(counted) <= 200 and sum(count for _, count in counted) == 50_001
    assert counted[-1] == ((900_000, 0, 0, 0), 1)
