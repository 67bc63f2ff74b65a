import pytest
import random_effects
import random_programs

from spmd.runtime.cpu import chains


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_programs_match_numpy_in_values_and_gradients(first):
    used = set().union(*map(random_programs.check, range(first, first + 25)))
    assert len(used) > 25


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_random_programs_with_writes_outside_state_and_extremes_match_numpy(first):
    assert sum(map(random_effects.check, range(first, first + 50))) >= 49


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_programs_match_numpy_in_generated_loops(monkeypatch):
    monkeypatch.setattr(chains, "SMALL_BLOCK", 1)
    monkeypatch.setattr(chains, "LEAST_ROW", 1)
    assert sum("fused" in random_programs.check(seed) for seed in range(200, 230)) > 15
