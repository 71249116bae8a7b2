import pytest

from forge.observability.summaries import interval, row_scores
from forge.types import Group, Row, Sample, Task


@pytest.mark.parametrize("count, quantile", [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (201, 1.972)])
def test_the_interval_of_a_mean_is_students(count, quantile):
    values = [2.0] * (count - 1) + [2.0 + count]  # the mean is 3, and its standard error 1
    assert interval(values) == pytest.approx((3 - quantile, 3 + quantile), abs=0.01 * quantile)


def test_passes_and_fails_get_wilsons_interval_which_is_never_empty():
    assert interval([1.0] * 8 + [0.0] * 2) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert interval([0.0] * 10) == pytest.approx((0, 0.278), abs=1e-3)
    assert interval([1.0]) is None


def test_a_failure_counts_as_the_worst_and_a_part_that_does_not_apply_is_left_out():
    samples = [Sample("", reward=-2, parts={"a": -2}), Sample("", error="broke"), Sample("", reward=1)]
    groups = [Group(Task(Row(i, "", None, {}, ""), 0), [sample]) for i, sample in enumerate(samples)]
    assert list(row_scores(groups).values()) == [-2, -2, 1]
    assert list(row_scores(groups, "a").values()) == [-2, -2]
