"""On-policy distillation: the student samples, and a teacher grades every token."""

import numpy as np

from forge.errors import ConfigError
from forge.harness.config import RunConfig, ServiceConfig
from forge.models.loading import load_tokenizer
from forge.models.resolve import pin_model, resolve_model
from forge.recipes import Recipe, Run
from forge.rl.advantages import advantage_function
from forge.rollouts.policy import retry_timeouts
from forge.types import Episode, Task


class Distill(Recipe):
    uses_policy = True
    grpo_keys = ("trainer.loss.advantage",)
    eval_metric = "teacher_kl"

    def __init__(self, teacher: str, reward_weight: float = 1.0) -> None:
        """`reward_weight` scales the advantage from any `rewards`. At 0 they only measure."""
        self.teacher, self.reward_weight = str(teacher), float(reward_weight)

    def configure(self, config: RunConfig) -> None:
        trainer = config.trainer
        student, teacher = (
            load_tokenizer(resolve_model(name, weights=False), trainer.trust_remote_code)
            for name in (trainer.initial_model, self.teacher)
        )
        # A family's tokenizer class may add a special token of its own, beyond those that the student has.
        added = set(teacher.all_special_tokens) - student.get_vocab().keys()
        if student.get_vocab() != {
            token: i for token, i in teacher.get_vocab().items() if token not in added
        }:
            raise ConfigError(
                f"The teacher {self.teacher} has another vocabulary than {trainer.initial_model}, "
                "so it can't grade its tokens. Use a teacher of the same family, "
                "or train on its answers with `recipe: sft`."
            )
        like_trainer = config.actors.trainer.model_dump(exclude={"mesh_name"})
        service = config.services.own.get("teacher") or ServiceConfig(**like_trainer)
        shared = trainer.model_dump(include={"dtype", "micro_batch_tokens", "trust_remote_code"})
        args = shared | service.args | {"model": pin_model(self.teacher)}
        config.services.own["teacher"] = service.model_copy(
            update={"actor": service.actor or "reference", "args": args}
        )

    async def batch(self, run: Run, tasks: list[Task]) -> list[Episode]:
        advantages = advantage_function(run.config.trainer.loss)
        episodes = [
            episode
            for group in await run.sample(tasks)
            for sample, advantage in zip(group.samples, advantages(group), strict=True)
            for episode in sample.episodes(advantage)
        ]
        teacher = await retry_timeouts(lambda: run.services["teacher"].logprobs.route(episodes))
        if run.config.policy.sampling_params.truncates:  # the sampler's are then of a cut-off distribution
            student = await run.services["trainer"].logprobs.call_one(episodes)
        else:
            student = [episode.logprobs for episode in episodes]

        divergences: list[float] = []
        for episode, theirs, ours in zip(episodes, teacher, student, strict=True):
            gaps = np.subtract(theirs, ours)
            episode.advantage = (gaps + self.reward_weight * np.asarray(episode.advantage)).tolist()
            divergences += (-gaps[episode.loss_mask]).tolist()
        if divergences:
            run.log({"teacher_kl": np.mean(divergences)})
        return episodes
