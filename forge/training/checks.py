"""Refuse a malformed batch before any rank computes on it."""

import math
import numbers
from array import array
from collections import defaultdict
from itertools import compress
from typing import Any

from forge.errors import DataError
from forge.rl.config import LossConfig
from forge.training.batching import loss_mask
from forge.types import Episode
from forge.util.text import shorten

_ROUNDING = 1e-3  # by which a log-probability may exceed 0


def check_episode(episode: Episode, model_config: Any) -> None:
    """Check each field of an episode. A number that isn't finite passes: its step is skipped."""
    if not isinstance(episode, Episode):
        raise DataError(f"A batch is a list of forge.types.Episode, not of {type(episode).__name__}.")
    vocabulary = model_config.vocab_size
    _check_ids("prompt_ids", episode.prompt_ids, vocabulary)
    _check_ids("token_ids", episode.token_ids, vocabulary)
    if not episode.prompt_ids or not episode.token_ids:
        raise DataError("An episode needs at least one token in each of prompt_ids and token_ids.")
    _check_length(episode, model_config)

    per_token = ["loss_mask", "logprobs", "ref_logprobs", "kept_ids", "top_logprobs"]
    if isinstance(episode.advantage, list):
        per_token.append("advantage")
        _check_numbers("advantage", episode.advantage)
    elif not _is_number(episode.advantage):
        raise _malformed("advantage", "a number, or a list with one per token", episode.advantage)
    for name in per_token:
        if (values := getattr(episode, name)) is None:
            continue
        if not isinstance(values, list):
            raise _malformed(name, "a list or None", values)
        if len(values) != len(episode.token_ids):
            raise DataError(f"An episode has {len(episode.token_ids)} token_ids but {len(values)} {name}.")

    mask = loss_mask(episode)
    if mask.count(True) + mask.count(False) != len(mask):
        raise _malformed("loss_mask", "True or False for each token (weights go in advantage)", mask)
    for name in ("logprobs", "ref_logprobs"):
        if (values := getattr(episode, name)) is not None:
            _check_numbers(name, values)
            _check_logprobs(name, list(compress(values, mask)))
    for token, kept in compress(zip(episode.token_ids, episode.kept_ids or (), strict=False), mask):
        _check_ids("kept_ids", kept, vocabulary)
        if kept and (token not in kept or len(set(kept)) < len(kept)):
            raise _malformed("kept_ids", f"distinct ids that include the sampled {token}", kept)
    for top in compress(episode.top_logprobs or (), mask):
        if not isinstance(top, dict):
            raise _malformed("top_logprobs", "a dict from token id to log-probability for each token", top)
        _check_ids("top_logprobs", list(top), vocabulary)
        _check_logprobs("top_logprobs", list(top.values()))

    if not _is_number(episode.temperature) or not 0 <= episode.temperature < math.inf:
        raise _malformed("temperature", "a number of at least 0", episode.temperature)
    budget = episode.max_tokens
    if budget is not None and not (isinstance(budget, numbers.Integral) and budget > 0):
        raise _malformed("max_tokens", "a whole number above 0, or None", budget)
    if not _is_number(episode.share) or not 0 <= episode.share <= 1:
        raise _malformed("share", "a number from 0 to 1", episode.share)
    if episode.ratio_to_sampler not in (True, False):
        raise _malformed("ratio_to_sampler", "True or False", episode.ratio_to_sampler)
    if not isinstance(episode.pair, numbers.Integral | None):
        raise _malformed("pair", "a whole number, or None", episode.pair)


def check_for_loss(episodes: list[Episode], loss: LossConfig) -> None:
    """Check that well-formed episodes have what the loss needs."""
    if loss.name == "dpo":
        _check_pairs(episodes)
    for episode in episodes:
        mask = loss_mask(episode)
        if loss.beta and episode.ref_logprobs is None and any(mask):
            fix = "Add them" if loss.name == "dpo" else "Add them, or set it to 0"
            raise DataError(f"loss.beta is above 0, but an episode has no ref_logprobs. {fix}.")
        if loss.score_centering and not all(compress(episode.top_logprobs or [{}] * len(mask), mask)):
            raise DataError(
                "loss.score_centering needs top_logprobs for every trained token, and an episode lacks some. "
                f"Sample with logprobs={loss.score_centering}, or set it to 0."
            )


def _check_pairs(episodes: list[Episode]) -> None:
    pairs = defaultdict(list)
    for episode in episodes:
        pairs[episode.pair].append(episode)
    if None in pairs:
        raise DataError("The dpo loss compares pairs, but an episode has no `pair` number.")
    for number, pair in pairs.items():
        if len(pair) != 2:
            raise DataError(f"Pair {number} has {len(pair)} episode(s). Give each number to exactly two.")
        a, b = (episode.advantage for episode in pair)
        if isinstance(a, list) or isinstance(b, list) or not (a < b or b < a):
            raise DataError(
                f"Pair {number} has the advantages {shorten(a)} and {shorten(b)}. Give each episode one "
                "number, and the preferred one the higher."
            )
        if not all(any(loss_mask(episode)) for episode in pair):
            raise DataError(f"An episode of pair {number} has every token masked. Leave the pair out.")


def _check_length(episode: Episode, model_config: Any) -> None:
    """Rotary positions go on past the model's context, but a table of learned ones ends there."""
    limit = getattr(model_config, "max_position_embeddings", None) or math.inf
    length = len(episode.prompt_ids) + len(episode.token_ids)
    if 0 < limit < length - 1 and not getattr(model_config, "rope_parameters", None):
        raise DataError(f"An episode has {length} tokens, but the model has only {limit} positions.")


def _check_ids(name: str, ids: Any, vocabulary: int) -> None:
    if not _is_list_of("q", ids):
        raise _malformed(name, "a list of token ids", ids)
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        raise DataError(f"An episode has {name} outside the model's {vocabulary}. Use the model's tokenizer.")


def _check_numbers(name: str, values: list[Any]) -> None:
    if not _is_list_of("d", values):
        raise _malformed(name, "numbers", values)


def _check_logprobs(name: str, values: list[Any]) -> None:
    _check_numbers(name, values)
    if values and max(values) > _ROUNDING:
        raise _malformed(name, "log-probabilities, which are at most 0", max(values))


def _is_list_of(typecode: str, values: Any) -> bool:
    if not isinstance(values, list):
        return False
    try:
        array(typecode, values)  # checks each item, at C's speed
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _is_number(value: Any) -> bool:
    return not getattr(value, "ndim", 0) and _is_list_of("d", [value])


def _malformed(name: str, expected: str, value: Any) -> DataError:
    return DataError(f"An episode's {name} should be {expected}, not {shorten(value)}.")
