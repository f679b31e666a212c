"""Exports a report or a finding, in the format that the file's suffix names."""

import json
import os
import shutil
import uuid
from pathlib import Path

from leakmagic.render.diagram import captioned_dot, inventory_dot
from leakmagic.render.layout import draw
from leakmagic.render.page import document
from leakmagic.report import Finding, Inventory, Report, StrPath
from leakmagic.schema import encode

SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html", ".json")
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def with_process(path: StrPath) -> str:
    """Return the path with `{rank}` and `{pid}` filled in. The rank is as the launcher gave it, or 0."""
    rank = next((os.environ[name] for name in _RANKS if name in os.environ), "0")
    return os.fspath(path).replace("{rank}", rank).replace("{pid}", str(os.getpid()))


def writable_target(path: StrPath) -> Path:
    """Return the path as an absolute one, so that a cell may change the working folder.

    Raises ValueError or OSError, with the cause, if we could not export to it.
    """
    # Unlike these two, Path's methods raise RuntimeError: for an unknown ~user, and for a loop of links.
    target = Path(os.path.expanduser(path)).absolute()
    real = Path(os.path.realpath(target))
    if target.suffix.lower() not in SUFFIXES:
        found = f"its suffix {target.suffix!r} is unknown" if target.suffix else "it has no suffix"
        raise ValueError(f"cannot export to {str(path)!r}: {found}; use one of {', '.join(SUFFIXES)}")
    if real.is_symlink():
        raise OSError(f"cannot export to {str(path)!r}: it is a link that leads back to itself")
    if not real.parent.is_dir():
        raise FileNotFoundError(f"cannot export to {str(path)!r}: the folder {str(real.parent)!r} does not exist")
    if real.is_dir():
        raise IsADirectoryError(f"cannot export to {str(path)!r}: it is a folder")
    if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise PermissionError(f"cannot export to {str(path)!r}: you have no permission to write there")
    return target


def export(subject: Report | Finding | Inventory, path: StrPath) -> None:
    target = writable_target(path)
    _replace(target.resolve(), _content(subject, target.suffix.lower()))


def _content(subject: Report | Finding | Inventory, suffix: str) -> bytes:
    if suffix == ".json":
        return json.dumps(subject.to_dict() if isinstance(subject, Report) else encode(subject), indent=1).encode()
    if suffix == ".html":
        return document(subject).encode()
    if isinstance(subject, Inventory):
        dot = inventory_dot(subject)
    else:
        dot = captioned_dot(subject.findings, subject) if isinstance(subject, Report) else captioned_dot([subject])
    return dot.encode() if suffix == ".dot" else draw(dot, suffix[1:])


def _replace(target: Path, content: bytes) -> None:
    """Write the file in one step, so that an existing one stays whole until the new one is."""
    draft = target.with_name(f".leakmagic-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
