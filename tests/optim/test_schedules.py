import pytest
import torch

from compressai_runner import InputError
from compressai_runner.optim.schedules import WarmupDecay


def schedule(total):
    return WarmupDecay(torch.optim.SGD([torch.zeros(1)], lr=2.0), total, warmup=4, decay=0.5)


def rates(scheduler, count):
    seen = []
    for _ in range(count):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def test_the_rate_rises_holds_and_falls_to_zero():
    seen = rates(schedule(100), 101)
    assert seen[:5] == [0.5, 1.0, 1.5, 2.0, 2.0]
    assert [seen[n] for n in (50, 75, 99, 100)] == pytest.approx([2.0, 1.0, 0.04, 0.0])


def test_an_extended_run_follows_the_schedule_of_its_new_length():
    short, longer = schedule(100), schedule(400)
    rates(short, 100)
    longer.load_state_dict(short.state_dict())
    assert rates(longer, 300) == rates(schedule(400), 400)[100:]


def test_a_scheduler_that_fails_on_its_arguments_is_named(train):
    with pytest.raises(InputError, match=r"schedulers\.net: it failed at step 3: ZeroDivision"):
        train("schedulers.net={type: StepLR, step_size: 0}")


@pytest.mark.slow
def test_a_run_that_would_train_only_its_quantiles_says_so(train, capsys):
    train("optimizers.net=null", "schedulers.net=null", "steps=1")
    assert "nothing but the quantiles" in capsys.readouterr().err
