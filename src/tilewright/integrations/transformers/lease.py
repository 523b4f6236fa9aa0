"""Steps that are started one after another, before the host knows that they are wanted."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.integrations.transformers.cache import Store


class Lease:
    """The use of a store for up to `room` steps, each of which takes the tokens in its cursor.

    Meanwhile `cache` is out of date. When the lease ends, it gets the steps that were kept, and the others are undone.
    A store that cannot rewind keeps them all the same, which is right only if nobody will read it.
    """

    def __init__(
        self, store: Store, cache: Any, room: int, run: Callable[..., list[Tensor]], is_current: Callable[[], bool]
    ) -> None:
        self.store, self.room, self.is_current, self.is_over = store, room, is_current, False
        self._cache, self._run, self._kept = cache, run, store.length

    def step(self) -> Tensor:
        """Starts a step, and gives its logits."""
        return self._start(for_effects=False)[0]

    def choose(self) -> None:
        """Starts a step that is wanted only for the choice that it leaves in the cursor."""
        self._start(for_effects=True)

    def _start(self, *, for_effects: bool) -> list[Tensor]:
        assert self.room > 0 and not self.is_over
        self.room, self.store.length = self.room - 1, self.store.length + 1
        return self._run(for_effects=for_effects)

    def keep(self) -> None:
        """Says that the oldest step in doubt is wanted."""
        self._kept += 1

    def end(self) -> None:
        if not self.is_over:
            self.is_over = True
            self.store.rewind(self._kept)
            self.store.publish(self._cache)
