"""Say why a run isn't learning. Each rule is a pure function from a run's history to a finding, or None."""

from dataclasses import replace

from forge.observability.findings import setup, speed, symptoms, updates
from forge.observability.findings.finding import Finding
from forge.observability.history import History

# Causes come before their symptoms. What was wrong before the first update can't be the updates' doing, and
# bad updates bring on most of the symptoms.
_RULES = [
    setup.groups_of_one,
    setup.greedy_sampling,
    setup.sampler_disagrees,
    setup.failing_rewards,
    setup.too_few_tokens,
    setup.hot_sampling,
    setup.equal_rewards,
    setup.nothing_to_prefer,
    setup.inverted_reward,
    setup.noisy_reward,
    updates.strong_weight_decay,
    updates.strong_entropy_term,
    updates.rate_too_high,
    updates.not_finite,
    updates.stale_samples,
    updates.strong_kl_penalty,
    updates.tight_clipping,
    updates.rate_too_low,
    symptoms.failures,
    symptoms.overfitting,
    symptoms.getting_worse,
    symptoms.lost_signal,
    symptoms.length_drift,
    symptoms.unfinished_answers,
    symptoms.silent_dataset,
    symptoms.skipped_rows,
]


def diagnose(history: History) -> list[Finding]:
    """A run's findings, at most one of each kind, the likeliest cause first."""
    if not history.steps:
        return []
    findings: list[Finding | None] = []
    # Steps under other settings are judged apart, and those under the latest settings come first.
    for stage in reversed([stage for stage in history.stages() if stage.steps]):
        note = f" The settings changed after step {stage.last_step}." * (stage.last_step < history.last_step)
        findings += [_with_note(finding, note) for finding in _apply_rules(stage)]
    by_kind: dict[str, Finding] = {}
    for finding in filter(None, [*findings, speed.bottleneck(history)]):
        by_kind.setdefault(finding.kind, finding)
    return list(by_kind.values())


def _apply_rules(stage: History) -> list[Finding]:
    found = [finding for rule in _RULES if (finding := rule(stage))]
    if not found:
        return list(filter(None, [symptoms.no_progress(stage)]))
    cause, *effects = found
    return [
        cause,
        *(_with_note(each, f" This may follow from [{cause.kind}], so mend that first.") for each in effects),
    ]


def _with_note(finding: Finding, note: str) -> Finding:
    return replace(finding, message=finding.message + note)
