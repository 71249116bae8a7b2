import random

import pytest

from forge.errors import ConfigError, TrainingError
from forge.rl.advantages import advantage_function
from forge.rl.config import LossConfig
from forge.types import Episode, Group, Sample
from forge.util.schema import parse

LOSSES = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"]


def of_rewards(config):
    function = advantage_function(config)
    return lambda rewards: function(Group(None, [Sample("", reward=reward) for reward in rewards]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [1.5, -0.5, -0.5, -0.5]),  # the mean is 0.25 and the sample deviation 0.5
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_each_loss_has_its_own_advantage(name, expected):
    assert of_rewards(LossConfig(name=name))([1, 0, 0, 0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_groups_without_a_difference_give_exact_zeros(name):
    advantage = of_rewards(LossConfig(name=name))
    assert advantage([0.1] * 3) == [0.0] * 3  # their mean, in floats, is not 0.1
    assert advantage([7.0]) == [0.0]
    assert advantage([]) == []


@pytest.mark.parametrize("name", LOSSES)
def test_advantages_sum_to_zero_and_ignore_a_shift(name):
    advantage, rng = of_rewards(LossConfig(name=name)), random.Random(0)
    for _ in range(50):
        rewards = [rng.gauss(0, 3) for _ in range(rng.randint(2, 9))]
        assert sum(advantage(rewards)) == pytest.approx(0, abs=1e-9)
        assert advantage([reward + 100 for reward in rewards]) == pytest.approx(advantage(rewards))


def test_own_advantage_is_used_and_checked(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def best(r): return [x == max(r) for x in r]\ndef short(r): return r[1:]\n")
    assert of_rewards(LossConfig(advantage=f"{file}:best"))([1, 3, 2]) == [0, 1, 0]
    with pytest.raises(TrainingError, match="one finite number per reward"):
        of_rewards(LossConfig(advantage=f"{file}:short"))([1, 2])


@pytest.mark.parametrize(
    ("values", "hint"), [({"name": "dr-grpo"}, "dr_grpo"), ({"advantage": "centred"}, "centered")]
)
def test_a_mistyped_name_suggests_the_right_one(values, hint):
    with pytest.raises(ConfigError, match=f"Did you mean '{hint}'"):
        parse(LossConfig, values)


def test_own_advantage_may_ask_for_the_samples_and_answer_per_token():
    def sample(reward, length):
        return Sample("", reward=reward, sequences=[Episode([1], [2] * length, None, 0.0)])

    def discounted(rewards, samples):
        return [[r / 2**i for i in range(len(s.token_ids))] for r, s in zip(rewards, samples, strict=True)]

    group = Group(None, [sample(1, 2), sample(None, 5), sample(4, 1)])
    assert advantage_function(LossConfig(name="dr_grpo"))(group) == [-1.5, 1.5]
    assert advantage_function(LossConfig(advantage=discounted))(group) == [[1, 0.5], [4]]
    with pytest.raises(TrainingError, match="one for each of the sample's token_ids"):
        advantage_function(LossConfig(advantage=lambda rewards: [[1], [1]]))(group)
