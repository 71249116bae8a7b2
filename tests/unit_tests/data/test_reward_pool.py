import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from forge.data.rewards import MathReward
from forge.data.rewards.config import RewardConfig
from forge.data.rewards.pool import RewardPool
from forge.errors import ConfigError, RewardError
from forge.types import Episode, Row, Sample
from forge.util.schema import parse

ROW = Row(0, "2+2?", "4", {"prompt": "2+2?", "answer": "4", "Difficulty Level": 3}, "rows.csv:2")
REWARDS = """
import asyncio, os, sys, time

def run(prompt, response, target):
    "The response is the code to run."
    scope = dict(globals())
    exec(response, scope)
    return scope.get("value")

async def run_async(prompt, response, target):
    return await eval(response)

def run_batch(completions, **columns):
    return [eval(completion) for completion in completions]

def renamed(question, answer, gold): return (question, answer, gold) == ("2+2?", "4!", "4")
def last_renamed(prompt, response, expected): return expected == "4"
def positional(p, r, t, /): return (p, r, t) == ("2+2?", "4!", "4")
def wrapped(*args, **kwargs): return args == ("2+2?", "4!", "4")
def column(prompt, response, target, difficulty_level, bonus=1): return difficulty_level - 2 * bonus
def rest(response, **kwargs): return kwargs["answer"] == kwargs["target"] == "4"
def context(response, prompt_text, token_ids, truncated, messages):
    return (prompt_text, token_ids, truncated, messages[1]["content"]) == ("<u>2+2?", [7], True, "4!")
def own_loop(response): return asyncio.run(asyncio.sleep(0, 1))
def trl(prompts, completions, completion_ids, answer, **kwargs):
    return [row == ("2+2?", "4!", [7], "4") for row in zip(prompts, completions, completion_ids, answer)]
def trl_chat(completions, **kwargs): return [c[0]["content"] == "4!" for c in completions]
async def trl_async(completions, answer): return [c[0] == a for c, a in zip(completions, answer)]
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str[0] == ground_truth, "pred": "four"}
class Scaled:
    def __init__(self, scale): self.scale = scale
    async def __call__(self, prompt, response, target): return self.scale / 2
def no_torch(response): return not {"torch", "sympy", "numpy"} & sys.modules.keys()
def needs_rubric(prompt, response, target, rubric): return 0
def nameless(text): return 0
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda fn, **settings: RewardConfig(fn=f"{tmp_path}/rewards.py:{fn}", **settings)


async def score(pool, *texts):
    samples = [Sample(ROW.prompt, text) for text in texts]
    await pool.score(ROW, samples)
    return samples


def totals(scores):
    return [score.reward for score in scores]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def test_every_calling_convention(reward):
    names = "renamed last_renamed positional wrapped column rest context own_loop trl trl_chat trl_async"
    configs = [reward(name) for name in [*names.split(), "compute_score", "no_torch"]]
    configs += [reward("Scaled", args={"scale": 2}), RewardConfig(fn="math")]
    async with RewardPool(configs, workers=1) as pool:
        pool.check(ROW.columns, True)
        tokens = [Episode([1], [7], None, 0)]
        samples = [Sample("2+2?", "4!", "<u>2+2?", stop_reason="length", sequences=tokens) for _ in range(2)]
        await pool.score(ROW, samples)
        for result in samples:
            assert result.error is None
            assert result.parts == dict.fromkeys(pool.names, 1.0)


async def test_weights_names_and_groups_at_once(reward):
    configs = [RewardConfig(fn="math", weight=2), RewardConfig(fn="math", weight=0.5)]
    configs.append(reward("column", name="level", weight=-1, args={"bonus": 0}))
    async with RewardPool(configs) as pool:
        groups = await asyncio.gather(*(score(pool, str(n), "4") for n in range(20)))
    assert [totals(group) for group in groups] == [[-0.5 if n == 4 else -3, -0.5] for n in range(20)]
    assert groups[0][1].parts == {"math": 1, "math_2": 1, "level": 3}


async def test_callables_from_python():
    bonus = 10
    configs = [RewardConfig(fn=lambda prompt, response, target: bonus), RewardConfig(fn=MathReward())]
    async with RewardPool(configs, workers=1) as pool:
        assert (await score(pool, "4"))[0].parts == {"lambda": 10, "MathReward": 1}
    assert json.loads(configs[1].model_dump_json())["fn"] == "forge.data.rewards.math:MathReward"


async def test_odd_values_are_failures_and_never_zeros(reward):
    odd = ["value = None", "value = float('nan')", "value = -float('inf')", "value = '1'", "value = {'a': 1}"]
    odd += ["1 / 0", "sys.exit(3)", "os._exit(3)", "raise ValueError('\\x1b[2J')", "input()"]
    async with RewardPool([reward("run")], workers=1) as pool:
        scores = await score(pool, "value = 1", *odd, "print('noise'); value = 0")
    assert totals(scores) == [1, *[None] * len(odd), 0]
    assert "run: returned None" in scores[1].error
    assert "ZeroDivisionError" in scores[6].error and "exit status 3" in scores[8].error


async def test_floats_and_dicts_mix(reward):
    async with RewardPool([reward("run")], workers=1) as pool:
        plain, detailed = await score(pool, "value = 0.5", "value = {'score': 1, 'format': 0}")
    assert (plain.reward, plain.parts) == (0.5, {"run": 0.5})
    assert (detailed.reward, detailed.parts) == (1, {"run": 1, "run/format": 0})


async def test_endless_loops_on_more_samples_than_workers(reward, tmp_path):
    endless = f"open(f'{tmp_path}/{{os.getpid()}}.pid', 'w')\nwhile True: pass"
    async with RewardPool([reward("run", timeout=1)], workers=2) as pool:
        scores = await score(pool, endless, endless, endless, "value = 1")
        assert totals(scores) == [None, None, None, 1]
        assert "timed out after 1 s" in scores[0].error
        assert [is_alive(int(file.stem)) for file in tmp_path.glob("*.pid")] == [False] * 3
        (last,) = await score(pool, "value = os.getpid()")
    assert not is_alive(int(last.reward))


async def test_async_rewards_overlap_and_are_limited(reward):
    meet = "globals().setdefault('barrier', asyncio.Barrier(2)).wait()"
    async with RewardPool([reward("run_async", timeout=1)], workers=1) as pool:
        *met, late = await score(pool, meet, meet, "asyncio.sleep(999)")
    assert sorted(totals(met)) == [0, 1] and "timed out" in late.error


async def test_one_bad_response_does_not_fail_a_trl_batch(reward):
    async with RewardPool([reward("run_batch"), RewardConfig(fn="math")], workers=1) as pool:
        assert totals(await score(pool, "1", "1/0", "None", "2")) == [1, None, None, 2]
        assert totals(await score(pool, "1", "os._exit(1)")) == [1, None]
        assert totals(await score(pool, "None # 4", "None # 5")) == [1, 0]  # it doesn't apply to this row


async def test_an_environments_reward_and_failure_are_carried():
    async with RewardPool([]) as pool:
        good, bad = Sample("", parts={"environment": 0.5}), Sample("", error="broke")
        await pool.score(ROW, [good, bad])
    assert (good.reward, good.parts) == (0.5, {"environment": 0.5})
    assert (bad.reward, bad.error) == (None, "broke")


async def test_a_cancelled_call_leaves_no_stale_reply(reward):
    async with RewardPool([reward("run")], workers=1) as pool:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(score(pool, "time.sleep(60); value = 1"), 0.1)
        assert totals(await score(pool, "value = 2")) == [2]
    with pytest.raises(RewardError, match="not running"):
        await score(pool, "value = 2")


async def test_mistakes_are_found_before_training(reward):
    mistakes = {
        "has no 'colum'. Did you mean 'column'": reward("colum"),
        "unexpected keyword argument 'bonnus'": reward("column", args={"bonnus": 1}),
        "missing 1 required .* 'pattern'": RewardConfig(fn="regex"),
        r"should take \(prompt, response, target\)": reward("nameless"),
        "takes 'rubric', but the dataset has no such column": reward("needs_rubric"),
    }
    for message, config in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            async with RewardPool([config]) as pool:
                pool.check(ROW.columns, True)
    with pytest.raises(ConfigError, match="Did you mean 'math'"):
        parse(RewardConfig, {"fn": "maths"})


def test_workers_ignore_ctrl_c_and_die_with_the_driver(reward, tmp_path):
    pids = tmp_path / "pids"
    stuck = (
        "import subprocess; child = subprocess.Popen(['sleep', '600'])\n"
        f"print(os.getpid(), child.pid, file=open({str(pids)!r}, 'w'), flush=True)\n"
        "sum(range(10**15))"  # holds the interpreter's lock
    )
    script = f"""
import asyncio, signal
from forge.data.rewards.config import RewardConfig
from forge.data.rewards.pool import RewardPool
from forge.types import Row, Sample
async def main():
    signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
    async with RewardPool([RewardConfig(fn={reward("run").fn!r}, timeout=600)]) as pool:
        await pool.score(Row(0, "", "", {{}}, ""), [Sample("", {stuck!r})])
asyncio.run(main())
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as driver:
        try:
            wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
            started = [int(pid) for pid in pids.read_text().split()]
            os.killpg(driver.pid, signal.SIGINT)
            assert driver.stdout.readline() == b"interrupted\n"
            assert all(map(is_alive, started))
        finally:
            driver.kill()
    try:
        wait_until(lambda: not any(map(is_alive, started)))
    finally:
        for pid in filter(is_alive, started):
            os.kill(pid, signal.SIGKILL)
