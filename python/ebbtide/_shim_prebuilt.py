"""The shims that a wheel carries, each with a record of what it was compiled from.

One is used only if compiling here would read the same sources and the same headers of
torch. So it serves a release's builds for the CPU and for every CUDA, and no build that
was patched or configured otherwise, whatever version that gives itself.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ._shim_build import Torch, source_digest

FOLDER = Path(__file__).parent / "_prebuilt"

_NOT_COMPARED = (
    # It names the build's CUDA and its options. The shim asks for those as it runs.
    "caffe2/core/macros.h",
    # Thousands of generated declarations. If one differs, the shim does not load.
    "ATen/ops/",
)


class NoMatch(NamedTuple):
    reason: str


def find(torch: Torch, folder: Path = FOLDER) -> Path | NoMatch:
    library, record = _files(torch, folder)
    if not library.exists():
        others = sorted(
            file.stem.removeprefix("torch-") for file in folder.glob("*.so")
        )
        return NoMatch(
            f"this ebbtide has no prebuilt shim for torch {torch.version}"
            + (f", only for {', '.join(others)}" if others else "")
        )
    try:
        built = json.loads(record.read_bytes())
        is_sound = built["library"] == _digest(library)
        difference = _difference(torch, built)
    except (OSError, ValueError, LookupError, TypeError):
        is_sound = False
    if not is_sound:
        return NoMatch(f"the prebuilt shim {library} is damaged, so reinstall ebbtide")
    if difference:
        return NoMatch(f"the prebuilt shim for torch {torch.release} {difference}")
    return library


def add(torch: Torch, folder: Path, compiled: Path, headers: Iterable[str]) -> None:
    """Put a shim in `folder`. `headers` are those of torch that the compiler read."""
    library, record = _files(torch, folder)
    folder.mkdir(parents=True, exist_ok=True)
    library.write_bytes(compiled.read_bytes())
    compared = sorted(name for name in headers if not name.startswith(_NOT_COMPARED))
    built = {
        "library": _digest(library),
        "commit": torch.commit,
        "source": source_digest(torch),
        "headers": {name: _digest(torch.include / name) for name in compared},
    }
    record.write_text(json.dumps(built, indent=1))


def _files(torch: Torch, folder: Path) -> tuple[Path, Path]:
    return folder / f"torch-{torch.release}.so", folder / f"torch-{torch.release}.json"


def _difference(torch: Torch, built: dict[str, Any]) -> str | None:
    if built["commit"] != torch.commit:
        return f"is for commit {built['commit'][:10]}, and not {torch.commit[:10]}"
    if built["source"] != source_digest(torch):
        return "is for another C++ ABI, or another version of ebbtide"
    include = torch.include
    for name, digest in built["headers"].items():
        header = include / name
        try:
            if _digest(header) != digest:
                return f"is for another build, in which {name} differs"
        except OSError as error:
            return f"cannot be checked against {header} ({error.strerror})"
    return None


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
