"""What Forge adds to each of vLLM's workers."""

from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
from torch import Tensor

from forge.generation.protocol import Weights
from forge.models.loading import as_stored, named_weights


class WorkerExtension:
    """The methods that vLLM mixes into its worker class."""

    def forge_run(self, pickled: bytes) -> bytes:
        """Run `function(worker)`. An error is returned: a raised one desynchronises vLLM's RPC for good."""
        try:
            return cloudpickle.dumps((cloudpickle.loads(pickled)(self), None))
        except Exception as error:
            try:
                return cloudpickle.dumps((None, error))
            except Exception:
                return cloudpickle.dumps((None, RuntimeError(repr(error))))


def load(weights: Weights, skeleton: Any, worker: Any) -> None:
    """Load the weights. `skeleton` comes ready made, as vLLM patches transformers in its workers."""
    # Always the whole model: reloading part of a fused layer corrupts it.
    worker.reload_weights(weights_iterator=in_stored_form(skeleton, weights.tensor))


def in_stored_form(skeleton: Any, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights under the names and in the shapes of the model's files, which vLLM expects."""
    for name in named_weights(skeleton):
        yield from as_stored(skeleton, name, read(name)).items()


def inspect(function: Any, worker: Any) -> Any:
    return function(worker.get_model(), vars(worker).setdefault("forge_state", {}))
