"""Decides whether a difference between the trees is the change's doing, or luck.

A harmless change can shift timing or thread order, and so let a bug of the base strike in another scenario.
Such a difference goes both ways among a scenario's variants. One that the change causes goes one way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from itertools import islice

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.search.edits import only_requests, requests_of
from cluster.search.gate.compare import BY_COMPARISON, is_past_the_end, variants, worse
from cluster.search.trial import Failure, Trial

Pair = Callable[[Config], tuple[Trial, Trial]]
"""Runs a scenario after the change, and on the base."""

_VARIANTS = 12
_ENOUGH_IF_NEW = 2  # variants that are worse, for a failure that the base has never shown
_ENOUGH = 5  # for one that it shows in other scenarios
_ENOUGH_IN_DOUBT = 8  # and for one that it shows in these, or that may be luck
_BY_LUCK = ("content/", "race/", "zeroing/")
# Scenarios that are worse in one way, and how many more for each that is better. Where both are as likely,
# the count ever gets that far in one hunt of 70.
_A_PATTERN, _FOR_EACH_BETTER = 7, 3
_LOOKS = 5  # at the first suspects with one id; from then on at the 8th, the 16th and so on
_VARIANTS_OF_A_FIX = 3


class Tally:
    """Counts scenarios by id. Those made from one another share their luck, and so count once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._requests: defaultdict[str, set[object]] = defaultdict(set)

    def add(self, names: Collection[str], config: Config) -> None:
        mine = {(each.prompt_token_ids, each.max_tokens) for each in requests_of(config)}
        for name in names:
            is_kin = "workload" in config.search.vary and 2 * len(mine & self._requests[name]) > len(mine)
            self.counts[name] += not is_kin
            self._requests[name] |= mine


class Judge:
    def __init__(self, pair: Pair, ids_of_base: Collection[str]) -> None:
        self._pair = pair
        self._of_base = {*ids_of_base, *BY_COMPARISON}  # an eviction order gives some scenarios fewer hits
        self._worse_in, self._better_in = Tally(), Tally()
        self.worse, self.better = self._worse_in.counts, self._better_in.counts
        self.shifts = False  # whether a scenario that passes on both trees has run otherwise after the change
        self._suspected: Counter[str] = Counter()

    def suspects(self, config: Config, changed: Trial, base: Trial) -> list[Failure]:
        """Counts a scenario's differences, and gives those that are worth a closer look."""
        found = {each.id: each for each in reversed(self._worse(changed, base))}
        self._worse_in.add(found, config)
        self._better_in.add({each.id for each in worse(base, changed)}, config)
        names = [name for name in reversed(found) if name not in BY_COMPARISON or self._is_a_pattern(name)]
        self._suspected.update(names)
        return [found[name] for name in names if (n := self._suspected[name]) <= _LOOKS or n & (n - 1) == 0]

    def plainest(self, config: Config, failure: Failure) -> Config:
        """Its request alone, or the scenario with no fault, if that is worse too. Less is left to luck."""
        request, count = failure.violation.request, len(requests_of(config))
        alone = [] if request is None or count < 2 else [only_requests(config, [request % count])]
        plainer = [*(replace(each, faults=()) for each in alone if each.faults), *alone]
        for each in plainer + [replace(config, faults=())] * bool(config.faults):
            if any(other.id == failure.id for other in self._worse(*self._pair(each))):
                return each
        return config

    def is_to_blame(self, config: Config, name: str) -> bool:
        if name in self._of_base and self.worse[name] < 2 * self.better[name]:
            return False
        # Whether a stale block shows depends on who is given it next, which a harmless change may decide.
        may_be_luck = name.startswith(_BY_LUCK) and self.worse[name] == 1
        struck, shared = 0, False
        for left, variant in zip(range(_VARIANTS - 1, -1, -1), variants(config), strict=False):
            changed, base = self._pair(variant)
            struck += any(each.id == name for each in self._worse(changed, base))
            shared |= any(each.id == name for each in base.failures)
            if (shared and may_be_luck) or any(each.id == name for each in worse(base, changed)):
                return False
            enough = self._enough(name, shared or may_be_luck)
            if struck >= enough:
                return True
            if struck + left < enough and name in self._of_base:
                return False
        # Few variants show it. That may be a rare bug of the base, if the change shifts runs at all.
        return name not in self._of_base and (not self.shifts or self.worse[name] > 1)

    def is_fixed(self, config: Config, name: str) -> bool:
        """For a failure that only the base had in this scenario."""
        pairs = (self._pair(variant) for variant in islice(variants(config), _VARIANTS_OF_A_FIX))
        return not any(each.id == name for changed, _ in pairs for each in changed.failures)

    def _worse(self, changed: Trial, base: Trial) -> list[Failure]:
        """A fix can uncover another of the base's bugs, or let one show in another way."""
        if changed.digest and base.digest and not (changed.failures or base.failures):
            self.shifts |= changed.digest != base.digest
        self._of_base |= {each.id for each in base.failures}
        found = worse(changed, base)
        self._of_base |= {each.id for each in changed.failures if each not in found}
        if not changed.struck_calls <= base.struck_calls:  # with a call more or fewer, a fault struck another
            return [each for each in found if each.id not in self._of_base]
        base_differs = [each for each in worse(base, changed) if not is_past_the_end(each, changed)]
        return [
            each
            for each in found
            if each.id not in self._of_base
            or not (is_past_the_end(each, base) or any(other.steps <= each.steps for other in base_differs))
        ]

    def _enough(self, name: str, in_doubt: bool) -> int:
        if name not in self._of_base:
            return _ENOUGH_IF_NEW
        if in_doubt:
            return _ENOUGH_IN_DOUBT
        return _ENOUGH_IF_NEW if self._is_a_pattern(name) and name not in BY_COMPARISON else _ENOUGH

    def _is_a_pattern(self, name: str) -> bool:
        return self.worse[name] >= _A_PATTERN + _FOR_EACH_BETTER * self.better[name]
