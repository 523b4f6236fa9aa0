"""The state that lets a step for one token follow another with no work of the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

MOST_END_TOKENS = 8
_NO_TOKEN = -1


class Cursor:
    """Each such step reads `tokens` and its positions, and then `follow` moves them on to its own greedy choice.

    `history[:, k]` is what the step that wrote position `k` chose. A row is `running` until it chooses one of the
    first `MOST_END_TOKENS` of `ends`, and from then on it chooses the last, which is the padding.
    """

    @torch.inference_mode(False)
    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros((batch, 1), dtype=torch.int64, device=device)
        self.history, self.running = self.tokens.new_zeros((batch, capacity)), self.tokens.new_ones((batch, 1))
        self.ends = self.tokens.new_full((MOST_END_TOKENS + 1,), _NO_TOKEN)
        self._positions: dict[tuple[int, ...], Tensor] = {}

    @property
    def state(self) -> list[Tensor]:
        return [self.running, self.history, self.ends]

    @torch.inference_mode(False)
    def positions(self, axes: tuple[int, ...]) -> Tensor:
        """With these axes before the batch."""
        if axes not in self._positions:
            self._positions[axes] = self.tokens.new_zeros((*axes, *self.tokens.shape))
        return self._positions[axes]

    def end_at(self, ends: Sequence[int], padding: int, running: Tensor) -> None:
        self.ends.copy_(torch.tensor([*ends, *[_NO_TOKEN] * (MOST_END_TOKENS - len(ends)), padding]))
        self.running.copy_(running[:, None])


def follow(logits: Tensor, tokens: Tensor, positions: Tensor | None, start: Tensor, state: Sequence[Tensor]) -> None:
    """Traced as the end of a step, in which the argmax starts in the output layer's epilogue."""
    running, history, ends = state
    chosen = torch.where(running != 0, logits.argmax(-1), ends[MOST_END_TOKENS])
    goes_on = running != 0
    for number in range(MOST_END_TOKENS):  # A reduction would be a launch of its own.
        goes_on = goes_on & (chosen != ends[number])
    history.index_copy_(1, start, chosen)
    tokens.copy_(chosen)
    running.copy_(goes_on)
    for counter in (start, positions):
        if counter is not None:
            counter.add_(1)
