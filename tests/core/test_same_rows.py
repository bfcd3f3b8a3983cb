"""What is remembered of some rows is never served for others."""

from dataclasses import replace

from circuitcheck.core.same_rows import SameRows
from circuitcheck.prompts.roles import positions, role_columns


def test_sets_of_the_same_rows_share_a_design_unless_they_sample_otherwise(mixed):
    assert mixed.with_bos(False).named("other").design is mixed.design
    assert mixed.sampling("prompt").design is not mixed.design
    assert mixed.take(range(9, -1, -1)).design.identities == mixed.design.identities[::-1]


def test_a_new_row_is_not_taken_for_one_that_was_dropped(mixed):
    known = SameRows()
    for text in map(str, range(200)):
        assert known.once((replace(mixed[0], text=text),), "text", text.lower) == text


def test_roles_are_found_again_when_the_start_changes(tiny, mixed):
    for prompts in (mixed.with_bos(True), mixed.with_bos(False)):
        assert role_columns(tiny.tokeniser, prompts)["object"] == positions(tiny.tokeniser, prompts, "object")
