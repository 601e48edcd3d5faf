"""What `check` says of a wrong result, a kernel that does not compile, and a case that proves too little."""

import dataclasses

import pytest
import torch
from commands import edit, forward_only, new_folder, rows_of, swiglu
from support import backends, cases_of

from swiglu_kit import kernel_registry, outputs
from swiglu_kit.backends.ascend.failures import Budget, broken_budget
from swiglu_kit.tolerances import Verdict, close
from swiglu_kit.tools import blind_spots, check
from swiglu_kit.tools.trial import Trial

SHAPE = {"m": 40, "k": 32, "n": 48}


def trial_of(cases=None, shape=SHAPE):
    return Trial(cases or cases_of("fused_swiglu"), shape, "torch", torch.device("cpu"))


def fault_after(damage, pass_="forward", name="y", trial=None):
    trial = trial or trial_of()
    results = trial.run(pass_, trial.ours())
    damage(results[name])
    [fault] = [verdict.fault for verdict in trial.verdicts(pass_, results) if not verdict.passed]
    return fault


@pytest.mark.parametrize(("pass_", "name"), [("forward", "y"), ("backward", "x")])
def test_rows_columns_and_the_worst_element(pass_, name):
    def damage(result):
        result[33:36, 8:10] += 50
        result[38, 20] = 1024

    fault = fault_after(damage, pass_, name)
    assert (fault.wrong, fault.rows, fault.columns) == (7, [(33, 35), (38, 38)], [(8, 9), (20, 20)])
    assert (fault.worst.index, fault.worst.got) == ([38, 20], 1024)
    assert [fault.within_tiles(rows).only_tail for rows in (16, 12, 8, 64)] == [True, False, False, None]
    assert "rows 33-35, 38 (4 of 40); columns 8-9, 20" in fault.lines()[0]


def test_a_sum_over_rows_has_no_tail_tile():
    fault = fault_after(lambda db: db[47:].add_(1000), "backward", "b_up").within_tiles(32)
    assert (fault.output, fault.rows, fault.columns, fault.only_tail) == ("db_up", [], [(47, 47)], None)


def test_never_written_is_told_from_a_computed_nan():
    def damage(y):
        y[0] = outputs.empty(y, y.shape[1:])
        y[1, :5] = torch.zeros(5) / 0

    fault = fault_after(damage)
    assert (fault.wrong, fault.never_written, fault.not_finite) == (53, 48, 5)


def test_an_int8_output_that_is_never_written():
    cases = cases_of("gmm_swiglu_quant")
    fault = fault_after(
        lambda q: q[3].copy_(outputs.empty(q, q.shape[1:])), name="q", trial=trial_of(cases, cases.quick)
    )
    assert (fault.rows, fault.never_written) == ([(3, 3)], 256)


def test_an_error_that_is_spread_thin():
    assert "slightly off all over" in fault_after(lambda dw: dw.mul_(1.015), "backward", "w_up").lines()[0]


@backends("ascend")
def test_a_loop_that_stops_before_the_tail(target, tmp_path):
    folder = forward_only(new_folder(tmp_path, "silu"))
    (folder / "tiles.json").unlink()  # tiles of 512 rows
    edit(folder / "kernels_pypto.py", "loop(0, gate.shape[0],", "loop(0, gate.shape[0] - 8,")
    command = "check", folder, "--backend ascend --shape m=520,n=64"
    [fault] = rows_of(*command, status=1)[0]["faults"]
    assert (fault["rows"], fault["only_tail"], fault["never_written"]) == ([[512, 519]], True, 8 * 64)
    table = swiglu(*command, status=1).stdout
    assert all(part in table for part in ("rows 512-519", "only in the tail tile", "never written", "worst: y[512, 0]"))


VECTOR_TILES = "set_vector_tiles(tiles, crowded=limit is not None, saving=save)"


@backends("ascend")
@pytest.mark.parametrize(
    ("old", "new", "buffer", "size"),
    [
        (VECTOR_TILES, "pypto.set_vec_tile_shapes(128, 512)", "UB", 192),
        ("tiles, crowded=limit is not None, saving=save", "type(tiles)(vec_m=128, vec_n=512), False", "UB", 192),
        ("*tiles.cube()", "[128, 128], [128, 4096], [128, 128]", "L1", 512),
        ("*tiles.cube()", "[16, 16], [512, 512], [128, 128]", "L0B", 64),
    ],
)
def test_a_tile_that_overflows(simulated, tmp_path, old, new, buffer, size):
    folder = forward_only(new_folder(tmp_path, "fused_swiglu"))
    line = edit(folder / "kernels_pypto.py", old, new)
    shape = "m=128,k=64,n=512" if buffer == "UB" else "m=16,k=4096,n=128"
    [row] = rows_of("check", folder, "--backend ascend --shape", shape, status=1)
    assert (row["budget"]["buffer"], row["budget"]["size_bytes"]) == (buffer, size * 1024)
    assert f"{buffer} has {size} KiB, and a tile needs {row['budget']['needed_bytes'] // 1024} KiB" in row["note"]
    assert f"exceeds MEM_{buffer}" in row["note"] and f"kernels_pypto.py:{line}: " in row["note"]


@backends("ascend")
def test_a_wrong_gradient_fails_only_the_kernels_that_led_to_it(target):
    trial = Trial(cases_of("swiglu_mlp"), {"m": 2, "h": 32, "i": 48}, "ascend", target.device)
    results, launches = check.recorded(trial, "backward", trial.ours(), compute=False)
    verdicts = [Verdict(f"d{name}", "", 0, 1) for name in results]
    owned = [[verdict.name for verdict in own] for own in check._own_verdicts(launches, results, verdicts)]
    assert list(zip((launch.kernel.name for launch in launches), owned, strict=True)) == [
        ("backward_down", ["dx", "dw_gate", "dw_up", "dw_down"]),
        ("backward_weights", ["dw_down"]),
        ("backward_activation", ["dx", "dw_gate", "dw_up"]),
        ("backward_weights", ["dw_gate", "dw_up"]),
        ("backward_input", ["dx"]),
    ]


def test_a_spill_is_a_broken_budget_and_other_errors_are_not():
    assert broken_budget("ASSERT: opSequenceAfterOOO_.size() == 3") == Budget("UB", None, 192 * 1024)
    assert broken_budget("tile shape not set") is None


def warnings_of(trial):
    found = []
    for pass_ in trial.cases.passes:
        trial.check(pass_)
        found += blind_spots.warnings(trial, pass_)
    return found


@pytest.mark.parametrize("name", kernel_registry.names())
def test_the_built_in_cases_have_no_blind_spot(name):
    assert warnings_of(trial_of(cases_of(name), cases_of(name).quick)) == []


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda a: {name: tensor / 1000 for name, tensor in a.items()}, "an all-zero y would pass"),
        (lambda a: {"b_gate": a["b_gate"] + 30}, "a kernel that leaves out the activation would pass"),
        (lambda a: {"b_up": a["b_up"] * 0}, "a kernel that ignores b_up would pass"),
        (lambda a: {"w_up": a["w_gate"]}, "a kernel that swaps w_gate and w_up would pass"),
        (lambda a: {"x": a["x"][:1].repeat(40, 1)}, "y with its rows shifted by one would pass"),
        (lambda a: {"x": a["x"] * 1e30}, "of the golden's y is NaN or too large"),
    ],
)
def test_inputs_that_could_hide_a_fault(change, warning):
    trial = trial_of()
    trial.arguments |= change(trial.arguments)
    assert any(warning in each for each in warnings_of(trial))


def test_an_integer_input_needs_no_gradient():
    cases = dataclasses.replace(
        cases_of("silu"),
        function=lambda x, rows, backend: x[rows],
        golden_backward=lambda dy, x, rows: {"x": dy.float()[rows]},
        inputs=lambda shape, random: {"x": random.normal(2, 8), "rows": torch.tensor([1, 0])},
        eager=None,
    )
    assert [(verdict.name, verdict.passed) for verdict in trial_of(cases).check("backward")] == [("dx", True)]


def test_a_function_with_no_backward_is_named():
    cases = dataclasses.replace(cases_of("silu"), function=lambda x, backend: x.detach())
    with pytest.raises(ValueError, match=r"test_failures.py:.* take golden_backward out"):
        trial_of(cases).check("backward")


def test_a_tolerance_that_could_hide_a_fault():
    loose = dataclasses.replace(cases_of("fused_swiglu"), outputs={"y": close(rtol=0.3, atol=1e-4)})
    assert [each.partition(":")[0] for each in warnings_of(trial_of(loose))] == ["y times 1.25 would pass"]
