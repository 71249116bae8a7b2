"""Group-relative policy optimisation: push each sample up or down by how it compares with its group."""

from forge.harness.config import RunConfig
from forge.harness.recipe import GRPO_KEYS
from forge.harness.run import run
from forge.recipes import Recipe, Run
from forge.rl.advantages import advantage_function
from forge.types import Episode, Group, Task
from forge.util.logging import get_logger

__all__ = ["run"]

logger = get_logger(__name__)


class GRPO(Recipe):
    uses_policy = True
    grpo_keys = GRPO_KEYS

    def configure(self, config: RunConfig) -> None:
        for source in (*config.sources, *config.evaluations):
            source.require_rewards()
        if config.group_size == 1 and not config.trainer.loss.advantage:
            logger.warning(
                "With group_size 1 no sample has another to be compared with, so nothing is learnt."
            )

    async def batch(self, run: Run, tasks: list[Task]) -> list[Episode]:
        groups = await run.sample(tasks)
        sampled = len(groups)
        if run.config.drop_equal_groups:
            groups, sampled = await self.replace_equal_groups(run, groups)

        advantages = advantage_function(run.config.trainer.loss)
        # A sample with no reward is left out of the baseline too. One that was only cut off stays in it.
        trained = [
            (sample, advantage)
            for group in groups
            for sample, advantage in zip(group.samples, advantages(group), strict=True)
            if not (run.config.mask_truncated and sample.truncated)
        ]
        attempts = sum(len(group.attempts) for group in groups)
        masked = 1 - len(trained) / attempts if attempts else 0.0
        run.log({"share/masked": masked, "prompts/dropped": sampled - len(groups)})
        return [episode for sample, advantage in trained for episode in sample.episodes(advantage)]

    async def replace_equal_groups(self, run: Run, groups: list[Group]) -> tuple[list[Group], int]:
        """Sample new tasks for the groups that teach nothing. Also returns how many were sampled in all."""
        wanted, sampled = len(groups), len(groups)
        kept = [group for group in groups if not group.all_equal]
        for _ in range(run.config.max_refills):
            if len(kept) < wanted:
                more = await run.sample(run.more_tasks(wanted - len(kept)))
                kept += [group for group in more if not group.all_equal]
                sampled += len(more)
        return kept, sampled
