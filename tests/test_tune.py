"""The tuner, the files that it writes, and the cache of simulated times."""

import dataclasses
import importlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty
import pytest
import torch
from commands import swiglu
from support import CPU, backends, cases_of

from swiglu_kit import kernel_registry, tile_files
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import pool, simulator
from swiglu_kit.backends.ascend.tiles import WORKSPACE_BYTES, CubeTiles, VectorTiles
from swiglu_kit.ops.fused_swiglu import tiles as fused
from swiglu_kit.ops.swiglu_mlp import tiles as mlp
from swiglu_kit.tiles import Tiles, TileTable, fixed, tunable
from swiglu_kit.tools import timing
from swiglu_kit.tools import tune as tuning
from swiglu_kit.tools.trial import Trial
from swiglu_kit.tools.tune_search import Search
from swiglu_kit.tools.tune_target import Target, targets

SHAPE = {"m": 700, "k": 512, "n": 1024}


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    path = tmp_path / "我的 tiles.json"
    monkeypatch.setenv("SWIGLU_TILES", str(path))
    yield path
    for name in kernel_registry.names():
        for table in cases_of(name).tables:
            table.forget()


@dataclasses.dataclass(frozen=True)
class ToyTiles(Tiles):
    a: int = tunable(0, range(8), "")
    b: int = tunable(7, range(8), "")
    c: int = fixed(1, "")

    def broken_rule(self, itemsize):
        return "a and b need more than 7" if self.a + self.b > 7 else None


class Toy:
    """`swiglu` behind a table, on a device whose clock reads a known function of the settings: least at a=5, b=2."""

    def __init__(self, folder, monkeypatch):
        self.table, self.used, self.effect = TileTable(str(folder / "tiles.py"), "torch", "toy", ToyTiles), [], {}
        cases = dataclasses.replace(cases_of("swiglu"), function=self.call, tables=[self.table], golden_backward=None)
        [self.target] = targets(Trial(cases, {"m": 3, "n": 8}, "torch", CPU))
        monkeypatch.setattr(timing, "measure", lambda calls, *_: [(call(), self.clock())[1] for call in calls])

    def call(self, gate, up, backend):
        self.used.append(tiles := self.table.choose(gate.itemsize, m=gate.shape[0], n=gate.shape[1]))
        effect = self.effect.get((tiles.a, tiles.b))
        if isinstance(effect, BaseException):
            raise effect
        return cases_of("swiglu").function(*((up, gate) if effect == "swapped" else (gate, up)), backend=backend)

    def clock(self):
        return 10.0 + 2 * (self.used[-1].a - 5) ** 2 + abs(self.used[-1].b - 2)

    def tune(self, seconds=600, **options):
        return tuning.tune(self.target, tuning.destination(self.target, False), seconds, **options)

    def in_use(self):
        return self.table.choose(2, m=3, n=8)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return Toy(tmp_path, monkeypatch)


def test_the_best_is_found_and_stored_and_no_rule_is_broken(toy, user_file):
    outcome = toy.tune()
    assert toy.in_use() == outcome.tiles == ToyTiles(5, 2)
    assert (outcome.start_us, outcome.time_us, outcome.stored_in) == (65, 10, toy.table.path)
    assert outcome.pruned and not any(tiles.broken_rule(2) for tiles in toy.used)
    assert not user_file.exists()  # a designer's folder keeps its own settings


def test_a_crash_is_survived_and_wrong_numbers_are_not_stored(toy):
    toy.effect = {(0, 6): RuntimeError("out of resources"), (5, 2): "swapped"}
    outcome = toy.tune()
    assert (outcome.crashed, outcome.time_us, toy.in_use()) == (1, 11, ToyTiles(5, 1))
    assert "refused: y is off by" in outcome.note


def test_a_kernel_that_is_always_wrong_stores_nothing(toy):
    toy.effect = {(a, b): "swapped" for a in range(8) for b in range(8)}
    assert toy.tune().failed and not toy.table.path.exists()


def test_ctrl_c_keeps_the_best_so_far(toy):
    toy.effect = {(5, 2): KeyboardInterrupt()}
    outcome = toy.tune()
    assert outcome.interrupted and 10 < outcome.time_us < 65 and toy.in_use() == outcome.tiles


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_during_the_winners_check_drops_it(toy, monkeypatch, presses):
    left, fault = [KeyboardInterrupt] * presses, Target.fault

    def interrupted(*arguments):
        if left:
            raise left.pop()
        return fault(*arguments)

    monkeypatch.setattr(Target, "fault", interrupted)
    try:
        kept = toy.tune().interrupted
    except KeyboardInterrupt:
        kept = False
    assert (kept, toy.in_use()) == ((True, ToyTiles(5, 2)) if presses == 1 else (False, ToyTiles()))


@pytest.mark.parametrize(("backend", "kernel", "cause"), [("torch", "ty", "kernel 'ty'"), ("cpu", "toy", "'cpu'")])
def test_a_misspelt_name_in_a_folders_own_file(toy, backend, kernel, cause):
    toy.table.path.write_text(text(entry(backend=backend, kernel=kernel)))
    with pytest.raises(ValueError, match=f"tiles.json, entry 1: .*{cause}"):
        toy.tune()


def test_budgets_and_a_search_from_elsewhere_never_make_it_slower(toy):
    assert toy.tune(seconds=0).tried == 1
    toy.tune()
    before = toy.table.path.read_bytes()
    outcome = toy.tune(start=ToyTiles(), candidates=2)
    assert (outcome.tried, outcome.failed, toy.table.path.read_bytes()) == (3, False, before)


def test_the_mlps_buffer_use_has_its_down_projection():
    use = mlp.ForwardTiles(l0_m=16, l1_k=128, down_n=96, down_k=1024).buffer_use(2)
    assert (use["L1"][0], use["the down projection's L1"][0]) == ((16 + 128) * 128 * 2, (16 + 96) * 1024 * 2)


def test_cube_candidates_differ_and_keep_the_rules():
    search, seen = Search(fused.PUBLISHED[fused.ASCEND_FORWARD], {**SHAPE, "m": 1024}, 2), []
    while tiles := search.propose():
        seen.append(search.fitted(tiles))
        search.report(tiles, math.inf)
    assert len(set(seen)) == len(seen) > 50 and search.pruned
    assert all(max(t.l0_m, t.l0_k, t.l0_n) <= 128 and t.vec_m * t.vec_n <= 128 * 128 for t in seen)
    assert "faster than the cube can" in CubeTiles(l0_m=64, l0_k=256, l0_n=64).broken_rule(2)


def entry(**changes):
    found = {"operator": "fused_swiglu", "backend": "ascend", "kernel": "forward", "shape": SHAPE}
    return found | {"settings": {"l1_reuse": 3}} | changes


def text(*entries, **changes):
    return json.dumps({"format": 1, "entries": entries} | changes, indent=1)


def forward_table():
    return TileTable(fused.__file__, "ascend", "forward", fused.ForwardTiles)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_entry_applies_only_where_it_was_tuned(user_file, encoding):
    others = [(4, SHAPE), *((2, SHAPE | change) for change in ({"m": 1025}, {"m": 512}, {"k": 576}, {"n": 1000}))]
    shipped = [forward_table().choose(itemsize, **shape) for itemsize, shape in others]
    user_file.write_text(text(entry(operator="swiglu_mlp", settings={}), entry()), encoding, newline="\r\n")
    assert [forward_table().choose(2, **SHAPE | {"m": m}).l1_reuse for m in (513, 1024)] == [3, 3]
    assert [forward_table().choose(itemsize, **shape) for itemsize, shape in others] == shipped


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        (text(entry())[:-9], "not valid JSON: .* line 1[0-9]"),
        ("[]", "must be of the form"),
        (text(format=2), "has format 2"),
        (text(7), "entry 1: it is 7"),
        (text(entry(), {"backend": "ascend"}), 'entry 2: it has no "kernel"'),
        (text(entry(), entry(shape=SHAPE | {"m": 800})), "entry 2: an earlier entry"),
        (text(entry(backend="Ascend")), "no backend 'Ascend'"),
        (text(entry(operator="fused")), "no operator 'fused'"),
        (text(entry(kernel="foward")), "no ascend kernel 'foward'"),
        (text(entry(shape={"m": 700})), "dimensions m, k, n"),
        (text(entry(shape=SHAPE | {"k": 0})), "k is 0"),
        (text(entry(settings={"tile": 4})), "no setting 'tile'; its settings are tile_m"),
        (text(entry(settings={"tile_m": "256"})), "tile_m cannot be '256'"),
        (text(entry(settings={"l0_k": 0})), "l0_k cannot be 0"),
        (text(entry(settings={"l1_k": 2048})), "L1 needs 1024 KiB and has 512 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_named_and_never_overwritten(user_file, content, cause):
    user_file.write_text(content)
    with pytest.raises(ValueError, match=f"我的 tiles.json.*{cause}"):
        forward_table().choose(2, **SHAPE)
    with pytest.raises(ValueError, match=cause):
        forward_table().store(user_file, 2, SHAPE, fused.ForwardTiles(), {"time_us": 1}, [])
    assert user_file.read_text() == content


def test_concurrent_writers_lose_nothing(user_file):
    user_file.write_text(text(entry(shape=SHAPE | {"k": 99}, why="{mine} | `留`")))

    def store(k, time_us):
        forward_table().store(user_file, 2, SHAPE | {"k": k}, fused.ForwardTiles(), {"time_us": time_us}, [])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(store, [k for k in range(1, 9) for _ in range(3)], [2, 1, 3] * 8))
    mine, *stored = tile_files.read_entries(user_file)
    assert sorted((e["shape"]["k"], e["time_us"]) for e in stored) == [(k, 1) for k in range(1, 9)]
    assert mine["why"] == "{mine} | `留`" and list(user_file.parent.iterdir()) == [user_file]


def test_an_interrupted_write_changes_nothing(user_file, monkeypatch):
    user_file.write_text(before := text(entry()))
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        tile_files.update(user_file, lambda entries: [])
    assert user_file.read_text() == before and list(user_file.parent.iterdir()) == [user_file]


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("table", [t for t in fused.TABLES if t.backend == "ascend"], ids=lambda table: table.kernel)
def test_shipped_tiles_keep_the_rules_at_any_shape(table, itemsize):
    for m in 1, 37, 700, 5000, 10**6:
        for k, n in (1, 1), (67, 131), (512, 1024), (768, 3072), (4096, 11008):
            tiles = table.choose(itemsize, m=m, k=k, n=n)
            assert tiles.broken_rule(itemsize) is None and tiles.tile_m <= max(16, 2 * m)
            assert tiles.stitch * tiles.workspace({"m": m, "k": k, "n": n}) <= WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune swiglo", "the operators are"),
        ("tune swiglu --backend torch", "no tile settings for the torch backend"),
        ("tune swiglu --shape q=3", "the dimensions are m, n"),
    ],
)
def test_usage_errors(command, cause):
    assert cause in swiglu(command, status=2).stderr


@backends("triton")
def test_triton_kernels_of_variants_and_of_training_are_found(target):
    found = targets(target.trial(cases_of("fused_swiglu"), {"m": 20, "k": 32, "n": 32}))
    by_name = {each.table.kernel: (each.pass_, each.variant.name, each.saving) for each in found}
    assert by_name["forward"] == ("forward", "", False)
    assert by_name["forward_saving"] == ("backward", "", True)
    assert by_name["backward_recomputed"] == ("backward", "recompute", False)
    assert found[0].fault(found[0].table.choose(2, **found[0].shape)) is None


@pytest.mark.parametrize("fails", ["saving", "limit", None])
def test_a_forwards_winner_is_checked_with_saving_and_with_a_limit(tmp_path, fails):
    table = TileTable(str(tmp_path / "tiles.py"), "torch", "toy", ToyTiles)

    def call(gate, up, backend, limit=None):
        crowded = {"saving": gate.requires_grad, "limit": limit, None: False}[fails]
        if table.choose(2, m=3, n=8) == ToyTiles(5, 2) and crowded:
            raise RuntimeError("the tile does not fit")
        return cases_of("swiglu").function(gate, up, limit=limit, backend=backend)

    cases = dataclasses.replace(cases_of("swiglu"), function=call, tables=[table])
    [forward] = targets(Trial(cases, {"m": 3, "n": 8}, "torch", CPU))
    assert forward.fault(ToyTiles(5, 2)) == (fails and "the tile does not fit")


@backends("ascend")
def test_in_the_simulator_later_calls_use_the_winner(simulated, user_file):
    slow = {"tile_m": 16, "vec_m": 1, "vec_n": 64}
    user_file.write_text(text(entry(operator="swiglu", kernel="backward", shape={"m": 16, "n": 512}, settings=slow)))
    command = "tune swiglu --backend ascend --shape m=16,n=512 --candidates 1 --json --kernel "
    assert "the kernels are forward, backward" in swiglu(command + "back", status=2).stderr
    [row] = json.loads(swiglu(command + "backward").stdout)
    assert (row["timing"], row["passed"], row["stored_in"]) == ("simulated", True, str(user_file))
    trial = Trial(cases_of("swiglu"), {"m": 16, "n": 512}, "ascend", CPU)
    with ascend.record(compute=False) as launches:
        trial.run("backward", trial.ours())
    assert dataclasses.asdict(launches[-1].tiles) == row["settings"]
    assert simulator.time_us(launches[-1]) == row["time_us"] < row["start_us"] / 2


@backends("ascend")
def test_ctrl_c_ends_the_simulators_jobs_and_stores(simulated, user_file):
    slow = {"tile_m": 16, "vec_m": 1, "vec_n": 64}
    user_file.write_text(text(entry(operator="swiglu", kernel="backward", shape={"m": 16, "n": 512}, settings=slow)))
    # A background job inherits SIGINT ignored.
    script = "import signal, swiglu_kit.cli as c; signal.signal(signal.SIGINT, signal.default_int_handler); c.app()"
    command = "tune swiglu --backend ascend --shape m=16,n=512 --kernel backward --seconds 3000"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, *command.split()], **pipes) as process:
        next(line for line in process.stderr if " µs best" in line and not line.startswith("   1 "))
        process.send_signal(signal.SIGINT)
        assert "stored in" in process.communicate()[0] and process.returncode == 130
    assert tile_files.read_entries(user_file)[0]["settings"]["vec_m"] > 1


@backends("ascend")
def test_a_cached_time_lasts_until_an_imported_file_or_an_argument_changes(simulated, tmp_path, monkeypatch):
    folder = tmp_path / "cached_operator"
    shutil.copytree(Path(faulty.__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
    kernels, helper = folder / "kernels_pypto.py", folder / "helper.py"
    kernels.write_text("from .helper import work\n" + kernels.read_text().replace("tile * 2.0", "work(tile)"))
    helper.write_text("def work(tile):\n    return tile * 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    jobs, submit = [], pool.submit
    monkeypatch.setattr(pool, "submit", lambda job, *rest: jobs.append(job) or submit(job, *rest))

    def time_us(tiles=faulty._TILES):
        with ascend.record(compute=False) as launches:
            importlib.import_module(folder.name).double(torch.ones(16, 64), tiles=tiles)
        return simulator.time_us(launches[0])

    first = time_us()
    assert (time_us(), len(jobs)) == (first, 1)
    assert time_us(VectorTiles(tile_m=16, vec_m=1, vec_n=64)) != first
    helper.write_text("def work(tile):\n    return tile * 2.0 / tile\n")
    assert time_us() > first
