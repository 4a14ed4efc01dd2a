"""N-gram drafts: guess that the text goes on as it did after the same tokens before."""

from cluster.engine.policy import Policy
from cluster.engine.sequence import Sequence

_LONGEST_MATCH = 3
_LOOK_BACK = 1024  # keeps a step's planning time flat in long contexts


class NgramPolicy(Policy):
    def drafts(self, seq: Sequence, most: int) -> tuple[int, ...]:
        """With a step in flight, guess past the tokens that it will sample too."""
        unknown = seq.scheduled + 1 - len(seq.tokens)
        return continuation(seq.tokens[-_LOOK_BACK:], unknown + most)[unknown:] if most else ()


def continuation(tokens: list[int], count: int) -> tuple[int, ...]:
    """What followed the latest of the longest earlier matches of the last tokens, repeated to `count`."""
    last = len(tokens) - 1
    ends = [end for end in range(last - 1, -1, -1) if tokens[end] == tokens[last]]
    for length in range(_LONGEST_MATCH, 0, -1):
        for end in ends:
            if end + 1 >= length and tokens[end + 1 - length : end + 1] == tokens[-length:]:
                return tuple([tokens[end + 1 + ahead % (last - end)] for ahead in range(count)])
    return ()
