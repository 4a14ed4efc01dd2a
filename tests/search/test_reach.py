"""The count of what the shipped corpus runs."""

import msgspec
import pytest

from cluster.search.reach import Scope, reach_of, table_rows
from cluster.search.shipped_corpus import corpus_file
from cluster.search.statements import statements_in

SOURCE = b"""\
def f(a):
    if is_rocm() and a:
        a += 1
    if is_rocm() or a:
        a += 2
    if not is_rocm():
        a += 3
def g():
    return 1
"""


@pytest.mark.parametrize(
    ("needs_hardware", "ran", "excluded", "share"),
    [({}, [2, 4, 6], 1, "50%"), ({}, [2, 3, 4, 6], 0, "57%"), ({"m.py:g": "why"}, [2, 4, 6], 2, "60%")],
)
def test_only_what_needs_hardware_and_did_not_run_is_left_out(needs_hardware, ran, excluded, share):
    scope = Scope({"Part": ["m.py"]}, r"is_rocm\(\)", needs_hardware)
    reach = reach_of("e/m.py", statements_in(SOURCE, "m.py"), {("e/m.py", line) for line in ran}, scope)
    assert (reach.statements, reach.excluded, reach.share) == (7, excluded, share)
    assert f"| 7 | {excluded} | {share} | {len(ran) / 7:.0%} |" in list(table_rows([reach], scope, ""))[-1]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_part_of_the_scope_has_a_file_in_the_shipped_list(engine):
    folder = corpus_file(engine).parent
    scope = msgspec.yaml.decode((folder / f"{engine}-scope.yaml").read_bytes(), type=Scope)
    rows = (folder / f"{engine}-unreached.tsv").read_text().splitlines()[1:]
    assert {scope.part_of(row.partition("\t")[0]) for row in rows} == set(scope.parts)
