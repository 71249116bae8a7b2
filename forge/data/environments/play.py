"""Play one episode, keeping every turn as the token ids that were sampled."""

import math
import numbers
from collections.abc import Awaitable, Callable
from typing import Any

from forge.data.datasets import Row
from forge.data.environments.calling import call
from forge.data.environments.config import EnvironmentConfig
from forge.data.environments.protocol import Environment, Step
from forge.data.environments.tools import ToolEnvironment
from forge.data.environments.trajectory import Trajectory
from forge.data.prompts import Renderer
from forge.data.rewards.outcome import describe
from forge.types import Completion, Message
from forge.util.text import shorten

Generate = Callable[[list[int], int], Awaitable[Completion]]
"""Takes all the ids so far, and the turn's number from 0."""


class _EnvironmentFailedError(Exception):
    """Users' code raised, hung or returned nonsense."""


async def play(
    config: EnvironmentConfig,
    row: Row,
    renderer: Renderer,
    generate: Generate,
    context_limit: int | None = None,
) -> Trajectory:
    """Let the model and a fresh environment take turns. The environment's failures end the episode with
    `error` set; those of `generate` are raised."""
    environment = config.create()
    trajectory = Trajectory()
    try:
        try:
            await _take_turns(trajectory, environment, config, row, renderer, generate, context_limit)
        finally:
            if hasattr(environment, "close"):
                await _guarded(environment.close, timeout=config.timeout)
    except _EnvironmentFailedError as error:
        trajectory.stop_reason, trajectory.error, trajectory.reward = "error", str(error), None
    return trajectory


async def _take_turns(
    trajectory: Trajectory,
    environment: Environment,
    config: EnvironmentConfig,
    row: Row,
    renderer: Renderer,
    generate: Generate,
    context_limit: int | None,
) -> None:
    renderer = renderer.with_tools(getattr(environment, "tools", None))
    # Tools have a limit for each call instead.
    timeout = None if isinstance(environment, ToolEnvironment) else config.timeout
    opening = _as_messages(await _guarded(environment.reset, row, timeout=config.timeout), "reset")
    trajectory.prompt_ids = renderer.render(opening)
    if context_limit and len(trajectory.prompt_ids) >= context_limit:
        raise _EnvironmentFailedError(
            f"reset gave {len(trajectory.prompt_ids)} tokens; the model takes {context_limit}"
        )
    for turn in range(config.max_turns):
        ids = trajectory.prompt_ids + trajectory.token_ids
        history = opening + trajectory.messages
        completion = await generate(ids, turn)
        trajectory.add_turn(completion)
        step = _checked(await _guarded(environment.step, completion.text, timeout=timeout))
        trajectory.add_step(step)
        if step.observation is None or completion.stop_reason == "length":
            return
        if turn + 1 == config.max_turns:
            trajectory.stop_reason = "max_turns"
            return
        observation = _as_messages(step.observation, "step")
        between = renderer.after_turn(history, completion.token_ids[-1], observation)
        if context_limit and len(ids) + len(completion.token_ids) + len(between) >= context_limit:
            trajectory.stop_reason = "context"
            return
        trajectory.add_observation(observation, between)


async def _guarded(method: Callable[..., Any], *args: Any, timeout: float | None) -> Any:
    try:
        return await call(method, *args, timeout=timeout)
    except Exception as error:
        raise _EnvironmentFailedError(describe(error)) from None


def _checked(step: Any) -> Step:
    if not isinstance(step, Step):
        raise _EnvironmentFailedError(f"step should return a Step, not {shorten(step)}")
    if step.reward is not None and not (isinstance(step.reward, numbers.Real) and math.isfinite(step.reward)):
        raise _EnvironmentFailedError(f"step gave the reward {shorten(step.reward)}, not a finite number")
    return step


def _as_messages(observation: Any, method: str) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    is_list = isinstance(observation, list) and observation
    if is_list and all(isinstance(m, dict) and m.keys() >= {"role", "content"} for m in observation):
        return observation
    raise _EnvironmentFailedError(f"{method} should give text or chat messages, not {shorten(observation)}")
