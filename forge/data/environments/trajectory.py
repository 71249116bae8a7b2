"""A sample as it grows, turn by turn."""

from dataclasses import dataclass, field

from forge.data.environments.protocol import Step
from forge.data.rewards.pool import Response
from forge.types import Completion, Message


@dataclass
class Trajectory:
    """One sample, of one turn or several."""

    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """Everything after the prompt. It always ends with a token of the model's."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's; 0 for an observation's tokens."""
    loss_mask: list[bool] = field(default_factory=list)
    """True for the model's own tokens."""
    text: str = ""
    """The model's last turn."""
    messages: list[Message] = field(default_factory=list)
    """The turns after the prompt."""
    stop_reason: str = "stop"
    """`stop`, `length` (a turn was cut off), `context` (no room for another turn), `max_turns` or `error`."""
    versions: list[int | None] = field(default_factory=list)
    reward: float | None = None
    """The sum of what the environment gave, if it gave anything."""
    counts: dict[str, int] = field(default_factory=dict)
    error: str | None = None
    """Why the environment failed. Such a sample must not be trained on."""

    @classmethod
    def of(cls, completion: Completion) -> "Trajectory":
        trajectory = cls(list(completion.prompt_ids))
        trajectory.add_turn(completion)
        return trajectory

    @property
    def truncated(self) -> bool:
        return self.stop_reason in ("length", "context")

    def response(self, prompt_text: str = "") -> Response:
        """What `RewardPool.score` takes. It carries the environment's reward and failure along."""
        own = [token for token, chosen in zip(self.token_ids, self.loss_mask, strict=True) if chosen]
        return Response(self.text, own, prompt_text, self.truncated, self.messages, self.reward, self.error)

    def add_turn(self, completion: Completion) -> None:
        self.token_ids += completion.token_ids
        self.logprobs += completion.logprobs
        self.loss_mask += [True] * len(completion.token_ids)
        self.text, self.stop_reason = completion.text, completion.stop_reason
        self.messages.append({"role": "assistant", "content": completion.text})
        for version in completion.versions or [completion.generator_version]:
            if self.versions[-1:] != [version]:
                self.versions.append(version)

    def add_observation(self, messages: list[Message], ids: list[int]) -> None:
        self.token_ids += ids
        self.logprobs += [0.0] * len(ids)
        self.loss_mask += [False] * len(ids)
        self.messages += messages

    def add_step(self, step: Step) -> None:
        if step.reward is not None:
            self.reward = (self.reward or 0.0) + float(step.reward)
        for name, count in {"turns": 1, **step.counts}.items():
            self.counts[name] = self.counts.get(name, 0) + count
