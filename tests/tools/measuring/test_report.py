import pytest

from tools.measuring import report
from tools.measuring.models import MODELS


def layer(ours, torch, variant="bare", count=1, **more):
    row = {"workload": "net", "variant": variant, "layer": f"layer of {ours}", "count": count}
    return row | {"ours_us": ours, "torch_us": torch, **more}


def summary(capsys, layers=(), models=(), planned=None):
    header = {"gpu": "made up", "commit": "0" * 40, "rehearsal": False, "planned": planned or {}, "failures": []}
    report.print_report(header | {"layers": [*layers], "models": [*models]})
    return " ".join(capsys.readouterr().out.split())


def test_the_geometric_mean_counts_losses(capsys):
    printed = summary(capsys, [layer(10, 36), layer(100, 90)])
    assert "bare torch 2 of 2 1 0.90x 1.80x 1.00x met" in printed and "layer of 100 1 100.0 90.0 0.90x" in printed
    assert "1.00x met so far" in summary(capsys, [layer(10, 36)], planned={"bare": 2})


@pytest.mark.parametrize(("count", "verdict"), [(1, "met"), (2, "MISSED")])
def test_a_slow_layer_misses_the_target_only_above_a_hundredth_of_its_model(capsys, count, verdict):
    printed = summary(capsys, [layer(100, 1000), layer(10, 7, count=count)])
    assert f"2.65x 1.00x {verdict}" in printed and ("below 0.8x: net layer of 10" in printed) == (count == 2)


def test_fused_layers_have_two_rivals_and_each_model_must_beat_its_better_one(capsys):
    times = {"resnet50": (30, 11), "hifigan": (20, 40), "sd_vae": (9, 8)}
    models = [
        layer(10, eager, "model", compiled_us=compiled, workload=name) for name, (eager, compiled) in times.items()
    ]
    printed = summary(capsys, [layer(10, 20, "fused", compiled_us=9)], models)
    assert "fused eager 1 of 1 0 2.00x 2.00x 1.25x met" in printed
    assert "fused torch.compile 1 of 1 1 0.90x 0.90x 1.10x MISSED" in printed
    assert "resnet50 model eager or Inductor 1 of 1 0 1.10x 1.10x 1.15x MISSED hifigan" in printed
    assert printed.endswith("2.00x 2.00x 1.15x met sd_vae model eager or Inductor 1 of 1 1 0.80x 0.80x 1.20x MISSED")


def test_halo_layers_are_also_held_to_im2col_and_the_narrow_ones_to_their_own_target(capsys):
    rows = [layer(10, 12, im2col_us=20, narrow=True), layer(20, 20, im2col_us=10, narrow=False), layer(30, 90)]
    printed = summary(capsys, rows)
    assert "narrow halo layers 1 of 1 0 1.20x 1.20x 1.30x MISSED" in printed
    assert "our im2col, halo layers 2 of 2 1 0.50x 1.00x" in printed


def test_every_model_is_reported():
    assert [(one.workload, one.variant) for one in report.COMPARISONS if one.workload] == [*MODELS]
