from pathlib import Path

import pytest

from tests.integrations.ranks import assert_ranks_pass


@pytest.mark.slow
def test_two_ranks_over_gloo_match_the_unsharded_model():
    assert_ranks_pass(Path(__file__).parent / "sharded_ranks.py")
