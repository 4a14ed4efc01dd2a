"""An exported test's shorthand must mean what it stands for."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.subjects.export.script import fold, prompt_literal

quick = settings(max_examples=100, derandomize=True, deadline=None)


@quick
@given(st.lists(st.integers(0, 1), min_size=1, max_size=30))
def test_a_prompts_literal_gives_the_prompt(tokens):
    assert eval(prompt_literal(tokens)) == tokens


@quick
@given(st.lists(st.integers(0, 2), max_size=40))
def test_folded_lines_do_the_same_in_the_same_order(calls):
    made = []
    exec("\n".join(fold([f"call({number})" for number in calls])), {"call": made.append})
    assert made == calls


def test_both_are_shorter_where_things_repeat():
    assert prompt_literal([7] * 500 + [1, 2]) == "[7] * 500 + [1, 2]"
    assert fold(["a()", "b()"] * 9) == ["for _ in range(9):", "    a()", "    b()"]
