"""Which torch a prebuilt shim is used for. `cargo xtask package` tries real ones."""

import shutil

import pytest

from ebbtide import _native, _shim, _shim_build, _shim_prebuilt
from ebbtide._shim_build import Torch

HEADERS = ["c10/Tensor.h", "caffe2/core/macros.h"]


@pytest.fixture
def torch(tmp_path):
    for name in [*HEADERS, "c10/Unread.h"]:
        header = tmp_path / "torch/include" / name
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(name)
    return Torch(tmp_path / "torch", "2.11.0+cu130", "a" * 40, cxx11_abi=True)


@pytest.fixture
def shim(torch, tmp_path):
    (tmp_path / "compiled").write_bytes(b"a library")
    _shim_prebuilt.add(torch, tmp_path / "prebuilt", tmp_path / "compiled", HEADERS)
    return tmp_path / "prebuilt/torch-2.11.0.so"


def find(torch, shim):
    return _shim_prebuilt.find(torch, shim.parent)


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0+cpu", "2.11.0+cu126"])
def test_every_build_of_the_release_with_the_same_headers_matches(torch, shim, version):
    for name in ["caffe2/core/macros.h", "c10/Unread.h"]:
        (torch.folder / "include" / name).write_text(version)
    assert find(torch._replace(version=version), shim) == shim


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": "2.11.1"}, "no prebuilt shim for torch 2.11.1, only for 2.11.0"),
        (
            {"version": "2.11.0.dev20260101+cpu"},
            "no prebuilt shim for torch 2.11.0.dev",
        ),
        ({"version": "2.11.0a0+gitaaaaaaa"}, "no prebuilt shim for torch 2.11.0a0"),
        ({"commit": "Unknown"}, "is for commit aaaaaaaaaa, and not Unknown"),
        ({"cxx11_abi": False}, "another C++ ABI"),
    ],
)
def test_any_other_torch_does_not(torch, shim, change, said):
    assert said in find(torch._replace(**change), shim).reason


def test_a_patched_torch_does_not_whatever_it_calls_itself(torch, shim):
    header = torch.folder / "include/c10/Tensor.h"
    header.write_text("one more field")
    assert "c10/Tensor.h differs" in find(torch, shim).reason
    header.unlink()
    assert f"cannot be checked against {header}" in find(torch, shim).reason


def test_a_shim_from_other_sources_is_not_used(torch, shim, monkeypatch):
    monkeypatch.setattr(_native, "shim_sources", lambda: [("shim.cpp", "")])
    assert "another version of ebbtide" in find(torch, shim).reason


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [(".so", "a libr"), (".json", ""), (".json", "{}"), (".json", "[]")],
)
def test_a_damaged_file_is_never_loaded(torch, shim, suffix, contents):
    shim.with_suffix(suffix).write_text(contents)
    assert "damaged, so reinstall" in find(torch, shim).reason


def test_one_that_matches_and_does_not_load_is_passed_over(shim, monkeypatch):
    monkeypatch.setattr(_shim_prebuilt, "find", lambda torch: shim)
    assert "does not load" in _shim.prebuilt.__wrapped__().reason


def test_a_torch_with_no_headers_is_not_blamed_on_the_compiler(torch, monkeypatch):
    monkeypatch.setenv("EBBTIDE_CACHE_DIR", str(torch.folder / "cache"))
    shutil.rmtree(torch.include)
    with pytest.raises(RuntimeError, match=r"not in .*/torch/include; install torch"):
        _shim_build.compile_once(torch, "no match")


def test_condas_headers_are_beside_the_libraries_that_it_links_to(torch, tmp_path):
    (torch.folder / "include").rename(tmp_path / "include")
    for folder in (torch.folder / "include", torch.folder / "lib", tmp_path / "lib"):
        folder.mkdir()
    (tmp_path / "lib/libc10.so").touch()
    (torch.folder / "lib/libc10.so").symlink_to("../../lib/libc10.so")
    assert torch.include == tmp_path / "include"


def test_builds_that_name_no_commit_get_a_shim_each(torch, monkeypatch):
    monkeypatch.setattr(_shim_build, "_fill_cache", lambda *_: None)
    (torch.folder / "lib").mkdir()
    unknown, shims = torch._replace(commit="Unknown"), set()
    for build in ("for the CPU", "for CUDA"):
        (torch.folder / "lib/libtorch_cpu.so").write_text(build)
        shims.add(_shim_build.compile_once(unknown, "no match"))
    assert len(shims) == 2


def test_with_no_compiler_the_error_says_why_one_is_needed(torch, shim, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setenv("EBBTIDE_CACHE_DIR", str(torch.folder / "cache"))
    other = torch._replace(version="2.12.0")
    with pytest.raises(RuntimeError, match=r"only for 2.11.0.\n.* install g\+\+"):
        _shim_build.compile_once(other, find(other, shim).reason)
