"""N-gram drafts: guess that the text goes on as it did after the same tokens before."""

from random import Random

from cluster.engine.policy import Policy
from cluster.engine.sequence import Sequence
from cluster.protocol.tokens import ALPHABET, next_token

_LONGEST_MATCH = 3
_LOOK_BACK = 1024  # keeps a step's planning time flat in long contexts


class NgramPolicy(Policy):
    def drafts(self, seq: Sequence, most: int) -> tuple[int, ...]:
        """With a step in flight, guess past the tokens that it will sample too."""
        if most and self.engine.draft_acceptance is not None:
            return _accepted_by_chance(seq, most, self.engine.draft_acceptance)
        unknown = seq.scheduled + 1 - len(seq.tokens)
        return continuation(seq.tokens[-_LOOK_BACK:], unknown + most)[unknown:] if most else ()


def _accepted_by_chance(seq: Sequence, most: int, chance: float) -> tuple[int, ...]:
    """Stands for a drafter in the simulator, whose tokens are known ahead. The draft for a position is right
    or wrong by a fixed draw, which also tells how far the step in flight will get."""

    def right(position: int) -> bool:
        return Random(seq.request.id << 32 | position).random() < chance

    token, position = seq.tokens[-1], len(seq.tokens)
    for _ in range(seq.scheduled + 1 - position):
        token, position = next_token(token, position), position + 1
        if not right(position - 1):
            break
    drafts = []
    for ahead in range(position, position + most):
        token = next_token(token, ahead)
        drafts.append(token if right(ahead) else (token + 1) % ALPHABET)
    return tuple(drafts)


def continuation(tokens: list[int], count: int) -> tuple[int, ...]:
    """What followed the latest of the longest earlier matches of the last tokens, repeated to `count`."""
    last = len(tokens) - 1
    ends = [end for end in range(last - 1, -1, -1) if tokens[end] == tokens[last]]
    for length in range(_LONGEST_MATCH, 0, -1):
        for end in ends:
            if end + 1 >= length and tokens[end + 1 - length : end + 1] == tokens[-length:]:
                return tuple([tokens[end + 1 + ahead % (last - end)] for ahead in range(count)])
    return ()
