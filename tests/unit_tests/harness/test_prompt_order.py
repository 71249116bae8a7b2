"""The settings that change which prompts a step gets."""

from collections import Counter

import pytest

from forge.harness.cursor import Cursor
from forge.harness.plan import make_plan
from forge.harness.recipe import StepRecord
from forge.recipes.config import read_config
from forge.types import Group, Sample
from tests.trainers import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_process")

SKIP = "skip_equal_prompts=true"


def open_cursor(project, *overrides, state=None):
    plan = make_plan(read_config(project.config, [SKIP, "eval=null", *overrides]))
    return Cursor(plan.training, plan.config, state)


def train(cursor, count, rewards, refill=False):
    """One step, in which each task's samples get `rewards(task)`."""
    record = StepRecord(1)
    tasks = cursor.take(count, record, refill)
    record.groups = [Group(task, [Sample("", reward=reward) for reward in rewards(task)]) for task in tasks]
    cursor.mark_trained(record)
    return tasks, record


def test_a_row_with_equal_rewards_comes_back_every_eighth_epoch_until_they_differ(project):
    cursor, kinds = open_cursor(project), [[0, 1], [1, 1], [0, 0], [1, None]]
    epochs = [train(cursor, 40, lambda task: kinds[task.row.index % 4]) for _ in range(24)]
    assert all(len(tasks) + record.skipped["skipped"] == 40 for tasks, record in epochs)
    late = Counter(task.row.index for tasks, _ in epochs[8:] for task in tasks)
    assert [late[row] for row in range(40)] == [16, 2, 2, 16] * 10
    assert max(len(tasks) for tasks, _ in epochs[8:]) == 25  # they don't all come back at once
    epochs = [train(cursor, 40, lambda task: [0, 1]) for _ in range(9)]
    assert len(epochs[-1][0]) == 40


def test_a_step_is_filled_even_if_no_row_teaches_anything(project):
    cursor = open_cursor(project)
    assert {len(train(cursor, 30, lambda task: [0, 0], refill=True)[0]) for _ in range(8)} == {30}


@pytest.mark.parametrize("weight, share", [(", weight: 1", 1 / 2), ("", 1 / 9)])
def test_skipping_keeps_a_mixtures_weights_and_resumes_in_it(project, weight, share):
    entries = [f"{{path: {project.folder}/train.jsonl, name: {name}{weight}}}" for name in ("easy", "useful")]
    mixture = f"dataset=[{', '.join(entries)}]"

    def steps(cursor, count):
        def rewards(task):
            return [1, task.dataset == "easy"]

        return [task for _ in range(count) for task in train(cursor, 10, rewards, refill=True)[0]]

    cursor = open_cursor(project, mixture)
    steps(cursor, 45)
    state, expected = cursor.state, steps(cursor, 36)
    assert sum(task.dataset == "easy" for task in expected) / 360 == pytest.approx(share, abs=0.01)

    stopped = open_cursor(project, mixture, state=state)
    stopped.take(30, StepRecord(46))  # drawn ahead, and never trained
    assert steps(open_cursor(project, mixture, state=stopped.state), 36) == expected


async def test_a_run_that_skips_prompts_counts_them_and_resumes_bit_for_bit(project):
    rows = project.write_rows("few.jsonl", [{"prompt": f"Say {i}", "answer": i} for i in range(8)])
    reward = project.use("def fn(token_ids, target): return token_ids[0] * (target < 2)")
    settings = [SKIP, "max_policy_age=0", "eval=null", f"dataset.path={rows}", f"rewards=['{reward}']"]
    settings += ["trainer.optimizer.lr=1e-4", "group_size=4"]
    unbroken = project.folder / "unbroken"
    await project.run(*settings, "steps=6", f"output_dir={unbroken}")
    await project.run(*settings, "steps=3")
    steps = await project.run(*settings, "steps=6")
    assert_same_tensors(project.weights(), project.weights(unbroken), atol=0)
    assert [line["prompts/skipped"] > 0 for line in steps] == [False] * 2 + [True] * 4
    later = [sample["row"] for sample in project.samples("train")[::4]][8:]
    assert len(later) == 16 and sum(row < 2 for row in later) > 4
