"""Going back replaces the optimisers' state and lowers the rate, and graphs must follow both."""

import pytest
from faults import Ruin
from helpers import ADAM, assert_alike, record, replays


@pytest.mark.slow
def test_a_replayed_run_goes_back_as_a_plain_one_does(gpu, fit):
    more = {"steps": 10, "steps_per_epoch": 5, "divergence": {"patience": 2}, **ADAM}
    plain, replayed = (
        fit(callbacks={"ruin": Ruin([7, 13])}, graph=graph, logdir=f"graph-{graph}", **more)
        for graph in (False, True)
    )
    assert [each["lr_factor"] for each in record("graph-True")["rollbacks"]] == [1, 0.5]
    assert min(replays(replayed)) > 0
    assert_alike(replayed, plain)
