import pytest

from tests.test_examples import main_of


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("multi_agent", -6), ("bandit", 0.9)])
def test_a_whole_run_learns(name, least):
    assert main_of(name)() > least
