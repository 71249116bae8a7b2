"""From prompts to scored groups of samples, for training and evaluation alike."""

import functools
import math
import random
from dataclasses import dataclass
from typing import Any

from forge.controller import ServiceHandle
from forge.data.environments.config import EnvironmentConfig
from forge.data.environments.play import play
from forge.data.environments.trajectory import Trajectory
from forge.data.rewards.pool import RewardPool, Score
from forge.observability.stopwatch import Stopwatch
from forge.recipes.config import RunConfig
from forge.recipes.inputs import Prompts, Task
from forge.recipes.lockstep import Lockstep
from forge.types import Completion
from forge.util.tasks import together


@dataclass
class Group:
    """The samples of one prompt."""

    task: Task
    samples: list[Trajectory]
    scores: list[Score]

    @property
    def rewards(self) -> list[float]:
        """Of the samples that have one."""
        return [score.total for score in self.scores if score.total is not None]

    @property
    def all_equal(self) -> bool:
        return len(set(self.rewards)) < 2

    def lines(self, step: int, split: str) -> list[dict[str, Any]]:
        """For `samples.jsonl`."""
        row = self.task.row
        return [
            {"step": step, "split": split, "row": row.index, "prompt": row.prompt, "target": row.target}
            | {"response": sample.messages if sample.counts else sample.text}
            | {"reward": score.total, "parts": score.parts, "error": score.error}
            | {"stop_reason": sample.stop_reason, "tokens": sum(sample.loss_mask)}
            for sample, score in zip(self.samples, self.scores, strict=True)
        ]


@dataclass
class Rollouts:
    config: RunConfig
    prompts: Prompts
    policy: ServiceHandle
    rewards: RewardPool

    async def groups(self, tasks: list[Task], params: dict[str, Any], watch: Stopwatch) -> list[Group]:
        """`params` override the policy's sampling parameters, and hold at least `n`."""
        # One call for each replica: prompts that enter an engine together share work, and repeat exactly.
        size = max(1, math.ceil(len(tasks) / self.config.services.policy.num_replicas))
        shares = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        with watch("generate"):
            sampled = await together(self._sample(share, params) for share in shares)
        samples = [group for share in sampled for group in share]
        with watch("reward"):
            return await together(self._score(*pair) for pair in zip(tasks, samples, strict=True))

    async def _sample(self, tasks: list[Task], params: dict[str, Any]) -> list[list[Trajectory]]:
        if self.config.environment:
            return await self._converse(self.config.environment, tasks, params)
        requests = [(task.prompt_ids, params | {"seed": task.seed}) for task in tasks]
        groups = await self.policy.generate_batch.route(requests)
        return [[Trajectory.of(completion) for completion in group] for group in groups]

    async def _converse(
        self, environment: EnvironmentConfig, tasks: list[Task], params: dict[str, Any]
    ) -> list[list[Trajectory]]:
        size = params["n"]
        lockstep = Lockstep(len(tasks) * size, self.policy.generate_batch.route)

        async def generate(seat: int, ids: list[int], turn: int) -> Completion:
            seed = random.Random(f"{tasks[seat // size].seed}/{seat % size}/{turn}").getrandbits(62)
            [completion] = await lockstep.ask(seat, (ids, params | {"n": 1, "seed": seed}))
            return completion

        async def episode(seat: int) -> Trajectory:
            row, prompts = tasks[seat // size].row, self.prompts
            turns = functools.partial(generate, seat)
            trajectory = await play(environment, row, prompts.renderer, turns, prompts.context)
            await lockstep.leave()
            return trajectory

        async with self.policy.session():
            played = await together(episode(seat) for seat in range(len(tasks) * size))
        return [played[start : start + size] for start in range(0, len(played), size)]

    async def _score(self, task: Task, samples: list[Trajectory]) -> Group:
        prompt_text = self.prompts.renderer.text(task.row.prompt)
        responses = [sample.response(prompt_text) for sample in samples]
        return Group(task, samples, await self.rewards.score(task.row, responses))
