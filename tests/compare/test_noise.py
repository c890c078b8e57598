import math
import random

import pytest
from scipy import stats

from ranktrace.compare.noise import ERROR_RATE, Change, judge

CALM = [100, 101, 99, 100.5, 99.5]


def verdict(base, new, threshold=5, rows=1):
    return judge(Change.between(base, new, ERROR_RATE / rows), threshold)


def scaled(times, factor):
    return [time * factor for time in times]


def launches(rng, noise, factor=1.0, count=5):
    return [100 * factor * math.exp(rng.gauss(0, noise)) for _ in range(count)]


def test_the_interval_is_welchs_on_the_log_scale():
    base, new = [100, 104, 97, 101], [120, 135, 128, 112, 131]
    logs = [list(map(math.log, side)) for side in (new, base)]
    expected = stats.ttest_ind(*logs, equal_var=False).confidence_interval(0.99)
    assert Change.between(base, new, 0.01).interval() == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("factor", "threshold", "expected"),
    [
        (1.3, 5, "worse"),
        (0.7, 5, "better"),
        (1.0, 5, "same"),
        (1.03, 5, "same"),  # real, and too small to matter
        (1.045, 5, "inconclusive"),
        (1.3, 40, "same"),
        (1.03, 0, "worse"),
        (1.0, 0, "inconclusive"),
    ],
)
def test_verdicts(factor, threshold, expected):
    assert verdict(CALM, scaled(CALM, factor), threshold)[0] == expected


def test_noise_is_not_sameness():
    noisy = [80, 125, 95, 110, 100]
    assert verdict(noisy, noisy)[0] == "inconclusive"


def test_one_launch_gives_no_verdict_however_large_the_change():
    assert verdict([100], [900]) == ("inconclusive", 5)
    assert verdict(CALM, [900])[0] == "inconclusive"


def test_equal_rounded_figures_do_not_make_an_interval_of_no_width():
    low, high = Change.between([10.0] * 3, [10.0] * 3, ERROR_RATE).interval()
    assert low < 0 < high


def test_one_wild_launch_neither_hides_nor_makes_a_slowdown():
    wild = [*CALM[:4], 400]
    assert verdict(wild, scaled(CALM, 1.3))[0] == "worse"
    assert verdict(wild, scaled(wild, 1.3))[0] == "worse"
    assert verdict(CALM, wild)[0] == "same"
    assert Change.between(CALM, wild, ERROR_RATE).note == "without 1 wild launch"


def test_two_slow_launches_in_five_are_not_set_aside():
    assert verdict(CALM, [100, 101, 99, 400, 410])[0] == "inconclusive"


@pytest.mark.parametrize(("rows", "noise"), [(1, 0.1), (12, 0.1), (12, 0.3)])
def test_a_config_rarely_fails_against_itself(rows, noise):
    rng, trials = random.Random(rows), 300

    def fails():
        pairs = ((launches(rng, noise), launches(rng, noise)) for _ in range(rows))
        return any(verdict(*pair, rows=rows)[0] == "worse" for pair in pairs)

    assert sum(fails() for _ in range(trials)) <= trials / 20


@pytest.mark.parametrize(("noise", "wild"), [(0.08, 1), (0.04, 3)])
def test_a_slowdown_of_30_per_cent_is_caught(noise, wild):
    rng, trials, caught = random.Random(2), 300, 0
    for _ in range(trials):
        base = launches(rng, noise)
        base[0] *= wild
        caught += verdict(base, launches(rng, noise, 1.3))[0] == "worse"
    assert caught >= 0.9 * trials


def test_the_repeats_that_are_asked_for_mostly_settle_it():
    noise, factor = 0.12, 1.15
    base = [100 * math.exp(noise * z) for z in (-1, 0, 1)]
    outcome, repeats = verdict(base, scaled(base, factor))
    assert outcome == "inconclusive"
    rng = random.Random(3)
    again = [
        verdict(launches(rng, noise, 1, repeats), launches(rng, noise, factor, repeats))[0]
        for _ in range(300)
    ]
    assert 0.7 < again.count("worse") / len(again) < 0.92
