"""Which runs are points of a curve, from folders with chosen figures."""

import json
from pathlib import Path

import pytest
from curve_files import RATES, ours, save, stored_run

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.of_runs.curves import run_curves


def config(lmbda, **more):
    return {"steps": 5, "model": {"type": "mbt2018"}, "task": {"lmbda": lmbda}} | more


def change(file, **keys):
    save(file, json.loads(Path(file).read_text()) | keys)


def test_an_unfinished_run_is_left_out_and_named(capsys):
    for rate in RATES:
        stored_run(f"runs/{rate}", config(rate), rate, 3 if rate == 0.5 else 0.9)
    change("runs/0.5/run.json", status="interrupted", step=3)
    assert main(["bdrate", ours("a.json"), "runs"]) == 0
    said = capsys.readouterr().out
    assert "runs/0.5 is left out: unfinished at step 3 of 5." in said and "-10.0000%" in said
    assert main(["bdrate", "a.json", "runs/0.5"]) == 2
    assert "unfinished at step 3 of 5" in capsys.readouterr().err


def test_a_result_from_before_a_runs_last_steps_is_left_out():
    for rate in RATES:
        stored_run(f"runs/{rate}", config(rate), rate)
        change(f"runs/{rate}/eval/infer.json", points=[{"step": 2 if rate == 1 else 5}])
    (curve,) = read_curves(["runs"])
    assert len(curve.points) == 3 and "at step 2, but trained to 5" in curve.notes[0]


def test_points_of_different_code_never_share_a_curve_or_a_mean_over_seeds():
    for seed in (0, 1):
        for rate in RATES:
            stored_run(path := f"runs/{seed}-{rate}", config(rate, seed=seed), rate)
            code = "silu" if (seed, rate) == (1, 1) else "gelu"
            change(f"{path}/eval/infer.json", points=[{"code": code}])
    found = [(c.name, {p.code for p in c.points}, len(c.points)) for c in read_curves(["runs"])]
    assert found == [
        ("seed=0", {"gelu"}, 4),
        ("seed=1, code=gelu", {"gelu"}, 3),
        ("seed=1, code=silu", {"silu"}, 1),
    ]


@pytest.mark.parametrize(("multiple", "is_told"), [(1, False), (997, True)])
def test_points_that_are_padded_differently_are_named_if_the_images_need_padding(multiple, is_told):
    for rate in RATES:
        stored_run(f"runs/{rate}", config(rate), rate)
        mode = {"pad_mode": "edge"} if rate == 1 else {}
        change(f"runs/{rate}/eval/infer.json", points=[{"pad_multiple": multiple} | mode])
    notes = " ".join(bd_rate(ours("a.json"), "runs").notes)
    assert ("padded differently (edge in" in notes) == is_told


def test_a_study_that_recorded_only_its_grid_keeps_its_warm_starts_on_their_curve():
    lambdas = [*RATES, 2.0]
    for rate in lambdas:
        own = {} if rate == 0.1 else {"steps": 9 if rate == 2 else 2, "init_from": "parent"}
        stored_run(f"runs/s/task.lmbda={rate:g}", config(rate, **own), rate)
    save("runs/s/study.json", {"format_version": 1, "sweep": {"task.lmbda": [*lambdas, 4]}})
    (curve,) = read_curves(["runs"])
    assert curve.name == "s" and len(curve.points) == 4
    assert curve.notes == (
        "runs/s/task.lmbda=4 is left out: not started.",
        "runs/s/task.lmbda=2 is left out: trained for 9 steps instead of 2.",
    )


def test_a_variant_that_left_the_grid_counts_only_where_its_members_are_named():
    for n in (8, 16):
        for rate in RATES:
            own = config(rate, model={"type": "mbt2018", "N": n})
            stored_run(f"s/model.N={n},task.lmbda={rate:g}", own, rate, 8 / n)
    save("s/study.json", {"format_version": 1, "sweep": {"task.lmbda": RATES, "model.N": [8]}})
    assert [curve.name for curve in read_curves(["s"])] == ["model.N=8"]
    assert [len(c.points) for c in read_curves(sorted(Path("s").glob("model*")))] == [4, 4]
    assert bd_rate(ours("a.json"), "s").rate == pytest.approx(0)


def test_a_member_may_be_a_link_and_its_other_seed_may_have_read_a_copy_of_the_images():
    for seed in (0, 1):
        for rate in RATES:
            own = config(rate, seed=seed, loaders={"train": {"path": f"copy{seed}"}})
            place = Path(stored_run(f"disk/{seed}-{rate}", own, rate))
            Path("s").mkdir(exist_ok=True)
            Path(f"s/seed={seed},task.lmbda={rate:g}").symlink_to(place.resolve())
    save("s/study.json", {"format_version": 1, "sweep": {"task.lmbda": RATES, "seed": [0, 1]}})
    stored_run("s/extra/tuned", config(1), 1)
    (curve,) = run_curves([Path("s")], nested=False)
    assert (curve.name, len(curve.points), len(curve.seeds), curve.notes) == ("s", 4, 2, ())


@pytest.mark.parametrize(
    ("loader", "factor", "counts"), [("valid", 3, False), ("train", 3, True), ("train", 30, False)]
)
def test_the_luck_of_an_epochs_crops_is_no_ruin(loader, factor, counts):
    for rate in RATES:
        stored_run(f"runs/{rate}", config(rate), rate)
    change("runs/0.5/run.json", best={"metric": f"{loader}.loss", "value": 1, "step": 2})
    rows = [
        {"per": "epoch", "epoch": n, "loader": loader, "loss": k, "mse": k / 1000, "bpp": 0.5}
        for n, k in enumerate([1, factor])
    ]
    Path("runs/0.5/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert len(read_curves(["runs"])[0].points) == 3 + counts
