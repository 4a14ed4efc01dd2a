"""The process that checks a server's outputs: it reads pickled requests and writes back verdicts."""

import os
import pickle
import sys
from contextlib import suppress

import torch

from cluster.check.oracle import check_record
from cluster.model.reference import Reference
from cluster.protocol.errors import cause_in_words
from cluster.runtime.live.verdict import judge
from cluster.subjects.registry import contract_for

_NICENESS = 5  # the workers come first, but it must not starve


def main() -> None:
    os.nice(_NICENESS)
    requests, verdicts = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError, BrokenPipeError):
        config, info = pickle.load(requests)
        if info.builtin:
            torch.set_num_threads(1)
        try:
            # Another engine runs the tag model, whose tokens need no reference.
            reference = Reference(config, info) if contract_for(config).runs_the_model else None
            while True:
                record, item = pickle.load(requests)
                if reference:
                    pickle.dump(judge(reference, record, item, info.dtype), verdicts)
                else:
                    pickle.dump(check_record(record, item, info.layout), verdicts)
                verdicts.flush()
        except (EOFError, BrokenPipeError):
            raise
        except Exception as error:
            pickle.dump(cause_in_words(error), verdicts)


if __name__ == "__main__":
    main()
