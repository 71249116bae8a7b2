"""Where a run's time goes, and which size to change."""

from forge.observability.findings.finding import Finding
from forge.observability.history import History

# The parts of the training loop, and of the wait for a batch: what each is, and what shortens it.
_ADVICE = {
    "train": (
        "training",
        "Raise trainer.micro_batch_tokens as far as memory allows, or actors.trainer.procs.",
    ),
    "push": (
        "pushing weights",
        "Raise prompts_per_step, so that they are pushed less often, or set trainer.lora.",
    ),
    "checkpoint": ("checkpoints", "Raise trainer.checkpoint.interval."),
    "evaluate": ("waiting for evaluations", "Raise eval.every, or set eval.limit."),
    "generate": (
        "waiting for samples",
        "Raise services.policy.num_replicas, or lower policy.sampling_params.max_tokens.",
    ),
    "reward": ("waiting for rewards", "Make `rewards` faster, or async if they wait for a service."),
    "environment": (
        "waiting for environments",
        "Make them faster, or raise max_policy_age to overlap more steps.",
    ),
    "reference": ("waiting for the reference model", "Raise services.reference.num_replicas."),
    "update": ("waiting for generators to take new weights", "Set policy.update_mode=in_flight."),
}
_WAITS = ("generate", "reward", "environment", "reference", "update")


def pace(run: History) -> Finding | None:
    """The part of a step that takes longest, whether or not anything is amiss."""
    part, seconds, share = _longest_part(run)
    if not share:
        return None
    what, advice = _ADVICE[part]
    if part in _WAITS and run.settings.get("max_policy_age") == 0:
        advice += " With max_policy_age=1 the next batch is made during training."
    message = f"{share:.0%} of a step, or {seconds:.1f} s, goes to {what}. {advice}"
    return Finding(run.first_step, "bottleneck", message, (f"seconds/{part}", "seconds/step"))


def bottleneck(run: History) -> Finding | None:
    """The `pace`, if the trainer idles for long enough to be worth a change."""
    part, seconds, share = _longest_part(run)
    # Some wait for samples is in the nature of RL, most of all on-policy.
    is_wasteful = seconds >= 5 and share >= 0.75 if part == "generate" else seconds >= 0.5 and share >= 0.5
    return pace(run) if is_wasteful and part != "train" and len(run.steps) >= 3 else None


def _longest_part(run: History) -> tuple[str, float, float]:
    """Its name, its seconds in a step, and its share of a step."""
    run = run[1:][-100:]  # the first step includes warming up
    spent = {part: sum(run.values(f"seconds/{part}")) for part in (*_ADVICE, "wait", "step")}
    if not spent["step"]:
        return "train", 0, 0
    # The parts of a batch overlap with training and with each other. The wait is put down to the longest.
    waited_for = max(_WAITS, key=spent.__getitem__)
    spent |= dict.fromkeys(_WAITS, 0) | {waited_for: min(spent["wait"], spent[waited_for])}
    part = max(_ADVICE, key=spent.__getitem__)
    return part, spent[part] / len(run.steps), min(spent[part] / spent["step"], 1)
