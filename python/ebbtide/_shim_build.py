"""Compiles the shim: for a wheel, or at first use with a torch that has none there."""

import fcntl
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import _native

_ERROR_LINES = 20
_COMPILER_REMEDY = "install g++ 11 or later, or set CXX to a C++20 compiler"

_log = logging.getLogger("ebbtide")


class Torch(NamedTuple):
    """A build of torch."""

    folder: Path
    version: str
    commit: str
    cxx11_abi: bool

    @classmethod
    def imported(cls) -> "Torch":
        import torch

        return cls(
            Path(torch.__file__).parent,
            str(torch.__version__),
            torch.version.git_version,
            torch.compiled_with_cxx11_abi(),
        )

    @property
    def release(self) -> str:
        """Its version, less a label such as `+cpu` or `+cu130`."""
        return self.version.partition("+")[0]

    @property
    def include(self) -> Path:
        """Its headers. Conda keeps them, with the libraries, outside the package."""
        if (self.folder / "include/c10").is_dir():
            return self.folder / "include"
        return (self.folder / "lib/libc10.so").resolve().parent.with_name("include")

    @property
    def library_bytes(self) -> int:
        return sum(it.stat().st_size for it in self.folder.glob("lib/libtorch_cpu.so"))


def _flags(torch: Torch) -> list[str]:
    return [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"),
        *("-DEBBTIDE_PYTHON", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}"),
    ]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def source_digest(torch: Torch) -> str:
    """Of the shim's files and flags. They are the same for every Python."""
    return digest_of(_flags(torch), _native.shim_sources())


def compile_in(
    folder: Path, torch: Torch, compiler: Sequence[str], extra: Sequence[str] = ()
) -> Path:
    """`extra` comes after the source and before torch's libraries."""
    for file, source in _native.shim_sources():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(source, encoding="utf-8")
    library = folder / "shim.so"
    arguments = [
        *_flags(torch),
        *(f"-I{folder / 'no_toolkit'}", "-isystem", str(torch.include)),
        *(str(folder / "shim.cpp"), "-o", str(library), *extra),
        *(f"-L{torch.folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    _run_compiler(compiler, arguments)
    return library


def compile_once(torch: Torch, reason: str) -> Path:
    """Give the cache's shim for this torch. `reason` says why no prebuilt one does."""
    # Conda's builds name no commit, and a patched one names that of its base.
    build = torch.version, torch.commit, torch.library_bytes
    digest = digest_of(build, source_digest(torch))
    path = _cache_folder() / f"shim-{digest[:20]}.so"
    try:
        if not path.exists():
            _fill_cache(path, torch, reason)
    except OSError as error:
        raise OSError(
            f"cannot keep ebbtide's compiled shim in {path.parent}: {error}; "
            "set EBBTIDE_CACHE_DIR to a writable folder"
        ) from error
    except RuntimeError as error:
        raise RuntimeError(f"{reason}.\n{error}") from None
    return path


def _cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("EBBTIDE_CACHE_DIR") or caches / "ebbtide")
    return folder.expanduser().absolute()


def _fill_cache(path: Path, torch: Torch, reason: str) -> None:
    if not (torch.include / "c10").is_dir():
        raise RuntimeError(
            f"ebbtide needs torch's C++ headers, which are not in {torch.include}; "
            "install torch again, and keep that folder"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks start together: one compiles, and the others wait for it.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        _log.warning("ebbtide: compiling its shim, once (about 30 s): %s", reason)
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            compile_in(Path(folder), torch, compiler).replace(path)


def _run_compiler(compiler: Sequence[str], arguments: list[str]) -> None:
    try:
        subprocess.run(
            [*compiler, *arguments],
            check=True,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise RuntimeError(
            f"ebbtide needs a C++ compiler once, but cannot run {compiler[0]!r} "
            f"({error.strerror}); {_COMPILER_REMEDY}"
        ) from None
    except subprocess.CalledProcessError as error:
        output = "\n".join(error.stderr.splitlines()[:_ERROR_LINES])
        raise RuntimeError(
            f"{compiler[0]} could not compile ebbtide's shim; {_COMPILER_REMEDY}. "
            f"It said:\n{output}"
        ) from None
