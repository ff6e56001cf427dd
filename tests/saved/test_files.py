"""The file as a stored format, and what may be wrong with one."""

import json
import random
import zipfile
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.models.saved import archive
from cute_kernels.registry import compiler
from tests.harness import on_gpu
from tests.registry.support import fill_the_disk, make_read_only

from .saving import exported, linear

FORMAT_1 = Path(__file__).parents[1] / "data" / "saved_format_1.pt2"  # of `linear`, for sm_90a. Never regenerate it


def edited(source, target, **changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, json.dumps(json.loads(content) | changes) if archive.EXTRA_FILE in name else content)
    return target


@pytest.fixture
def stale(tmp_path):
    return edited(FORMAT_1, tmp_path / "stale.pt2", sources="0" * 64)


@pytest.mark.filterwarnings("ignore:.*are stale")
def test_format_1_still_opens():
    model, x = linear()
    assert torch.equal(torch.export.load(FORMAT_1).module()(x), model(x))
    with on_gpu() as gpu, torch.no_grad():
        assert torch.equal(ck.load(FORMAT_1, gpu.device).module()(x.to(gpu.device)).cpu(), model(x))
        assert gpu.launches


def test_stale_kernels_are_rebuilt_even_with_no_folder_to_write_in(stale, idle, compiled, registry, monkeypatch):
    make_read_only(monkeypatch)
    with pytest.warns(Warning) as caught:
        served = ck.load(stale, "cpu")
    assert any("are stale" in str(each.message) and "were rebuilt" in str(each.message) for each in caught)
    compiled.clear()
    served.module()(linear()[1])
    assert idle and not compiled


def test_stale_kernels_with_no_compiler_name_the_cause_and_a_cure_that_works(stale, idle, registry, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ck.KernelNotFound, match=r"are stale.*not installed") as error:
        patch.setattr(compiler, "is_installed", lambda: False)
        ck.load(stale, "cpu")
    exec(str(error.value).splitlines()[-1].strip(), {"cute_kernels": ck, "torch": torch})
    assert archive.read(stale, "sm_90a").builds["sm_90a"].binaries


def test_a_file_that_is_cut_short_or_has_a_wrong_byte_is_refused(tmp_path):
    whole, path, rng = FORMAT_1.read_bytes(), tmp_path / "model.pt2", random.Random(0)
    with zipfile.ZipFile(FORMAT_1) as members:
        contents = [members.read(each) for each in members.infolist() if each.file_size > 100]
    places = [whole.index(content) + rng.randrange(len(content)) for content in contents]
    assert len(places) >= 4  # the weight, the graph, the example and the kernels
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    for content in (b"", b"text", whole[: len(whole) // 2], whole[:-1], *flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.pt2 is damaged.*Copy it again"):
            ck.load(path, "cpu")


def test_other_files_are_named_for_what_they_are(tmp_path):
    with pytest.raises(ValueError, match=r"in format 2, .*upgrade"):
        ck.load(edited(FORMAT_1, tmp_path / "newer.pt2", format=2), "cpu")
    with pytest.raises(ValueError, match="damaged"):
        ck.load(edited(FORMAT_1, tmp_path / "odd.pt2", architectures=None), "cpu")
    with pytest.raises(ValueError, match="has no kernels inside"):
        ck.load(FORMAT_1.with_name("format_3") / "exported.pt2", "cpu")
    with pytest.raises(FileNotFoundError):
        ck.load(tmp_path / "absent.pt2", "cpu")


def test_a_program_from_a_later_torch_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(FORMAT_1) as old, zipfile.ZipFile(tmp_path / "later.pt2", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, content.replace(b'"major": ', b'"major": 9') if "models/" in name else content)
    with pytest.raises(ValueError, match="Use the version of torch that saved it"):
        ck.load(tmp_path / "later.pt2", "cpu")


def test_a_failed_save_leaves_the_earlier_file(compiled, tmp_path, monkeypatch):
    program, path = exported(*linear()), tmp_path / "model.pt2"
    ck.save(program, path)
    before = path.read_bytes()
    fill_the_disk(monkeypatch)
    with pytest.raises(OSError, match=r"No space.*model\.pt2"):
        ck.save(program, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
