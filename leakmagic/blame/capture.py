"""Reads a memray capture. It is run as a script, since the symbols of a large library take hundreds of megabytes.

`capture.py FILE MARK` prints, as JSON, the stacks of the blocks that were allocated before a mapping of MARK bytes
and never freed.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_MOST_STACKS, _MOST_BLOCKS, _DEEPEST = 60, 20, 80
_DUMPED = re.compile(
    r"NATIVE_\w+ ip=(?P<ip>\w+) index=(?P<caller>\d+)"
    r"|SEGMENT_HEADER filename=(?P<file>.*) num_segments=\d+ addr=(?P<base>\S+)"
    r"|SEGMENT (?P<start>\S+) (?P<size>\w+)"
)


def _number(text: str) -> int:
    return 0 if text == "(nil)" else int(text, 16)


class _Files:
    """The file of each native frame, which memray tells only in its dump of a capture."""

    def __init__(self, capture: str) -> None:
        self._frames: list[tuple[int, int]] = []
        self._segments: dict[range, str] = {}
        command = [sys.executable, "-c", "import memray, sys; memray.dump_all_records(sys.argv[1])", capture]
        with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", errors="replace") as dump:
            for found in filter(None, map(_DUMPED.match, dump.stdout or ())):
                if found["ip"]:
                    self._frames.append((_number(found["ip"]), int(found["caller"])))
                elif found["base"]:
                    file, base = found["file"], _number(found["base"])
                else:
                    start = base + _number(found["start"])
                    self._segments[range(start, start + _number(found["size"]))] = file

    def along(self, stack: int) -> Iterator[str]:
        """Yield the file of each frame of a native stack, the innermost first."""
        while 0 < stack <= len(self._frames):
            address, stack = self._frames[stack - 1]
            yield next((file for segment, file in self._segments.items() if address in segment), "")


def _native_frames(record: Any, files: _Files) -> Iterator[tuple[str, str]]:
    """Yield the functions and files up to the Python code that called them. An address can stand for several."""
    along, done = files.along(record.native_stack_id), 0
    for depth in range(1, _DEEPEST):
        file, frames = next(along, ""), record.native_stack_trace(depth)
        for function, _, _ in frames[done:]:
            if function.startswith("_PyEval_EvalFrame"):
                return
            yield function, file
        done = len(frames)


def _survivors(reader: Any, kinds: Any, mark: int) -> Iterator[Any]:
    """Yield the records of the blocks that were allocated before the mark, and never freed."""
    frees, blocks, is_before_mark = (kinds.FREE, kinds.MUNMAP), dict[int, Any](), True
    for record in reader.get_allocation_records():
        if record.allocator in frees:
            blocks.pop(record.address, None)
        elif record.allocator == kinds.MMAP and record.size == mark:
            is_before_mark = False
        elif is_before_mark:
            blocks[record.address] = record
    yield from blocks.values()


def main(capture: str, mark: str) -> None:
    import memray

    # It must stay open, or its records have no stacks.
    reader, by_stack = memray.FileReader(capture), defaultdict(list)
    for record in _survivors(reader, memray.AllocatorType, int(mark)):
        by_stack[record.stack_id, record.native_stack_id].append(record)
    files = _Files(capture)
    heaviest = sorted(by_stack.values(), key=lambda records: -sum(block.size for block in records))[:_MOST_STACKS]
    stacks = [
        {
            "size": sum(block.size for block in records),
            "is_mapped": records[0].allocator == memray.AllocatorType.MMAP,
            "blocks": [(block.address, block.size) for block in records[:: -(-len(records) // _MOST_BLOCKS)]],
            # With no limit it would leave out as many outer frames as there were when tracking began.
            "python": [(file, line) for _, file, line in reversed(records[0].stack_trace(sys.maxsize))],
            "native": list(_native_frames(records[0], files)),
        }
        for records in heaviest
    ]
    json.dump(stacks, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
