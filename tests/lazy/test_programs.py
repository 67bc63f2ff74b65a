"""Sharded arrays give what NumPy's give."""

import lazy_programs
import pytest


@pytest.mark.parametrize(
    ("mesh", "layouts"),
    [("x=2", (None, None, None)), ("a=2,b=2", ("a,b", "(3)(3:b),_", "a+b"))],
    ids=["rows", "mixed"],
)
@pytest.mark.parametrize("name", lazy_programs.PROGRAMS)
def test_a_program_gives_numpys_results_and_gathers_for_no_missing_rule(name, mesh, layouts):
    lazy_programs.check(name, mesh, layouts)
