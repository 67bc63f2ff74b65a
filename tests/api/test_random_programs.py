import pytest
import random_programs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_programs_match_numpy_in_values_and_gradients(first):
    used = set().union(*map(random_programs.check, range(first, first + 25)))
    assert len(used) > 25
