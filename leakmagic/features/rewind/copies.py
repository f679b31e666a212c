"""Copies of tensors' bytes, in a temporary file. No counter of the process sees those, and they take no GPU memory."""

import io
import shutil
import tempfile
from collections.abc import Iterable

from leakmagic.counters import headroom
from leakmagic.libraries.torch.contents import Span
from leakmagic.runtime.faults import Tolerating

_SHARE_OF_ROOM = 0.5


class Copy:
    """What a span held at one moment. Without room for all of that, it has only a sample, to notice a change."""

    def __init__(self, span: Span) -> None:
        span.let_go()
        self.span, self._sample = span, span.sample()
        self._place: tuple[io.FileIO, int] | None = None
        self._is_suspect = False

    @property
    def is_whole(self) -> bool:
        return self._place is not None

    def suspect(self) -> None:
        """Note a sign that the span has been written to, which a sample can miss."""
        self._is_suspect = True

    def has_changed(self, is_thorough: bool) -> bool:
        """Return whether the span is alive and holds other bytes. Unless `is_thorough`, a quiet sample is believed."""
        if (sample := self.span.sample()) is None:
            return False
        if not self.is_whole:
            return self._is_suspect or sample != self._sample
        has_changed = sample != self._sample or ((is_thorough or self._is_suspect) and not self.equals(self.span))
        self._is_suspect |= has_changed
        return has_changed

    def equals(self, span: Span) -> bool:
        """Return whether another span of this size holds the bytes, as far as can be told."""
        if span.sample() != self._sample:
            return False
        if not self.is_whole:
            return True
        file, saved = self._rewound_file(), bytearray()
        for chunk in span.chunks():
            saved = saved if len(saved) == len(chunk) else bytearray(len(chunk))
            _read(file, memoryview(saved))
            if saved != chunk:
                return False
        return True

    def write_to(self, span: Span) -> None:
        file = self._rewound_file()
        for blank in span.blanks():
            _read(file, blank)

    def append_to(self, file: io.FileIO) -> None:
        offset = file.seek(0, io.SEEK_END)
        for chunk in self.span.chunks():
            while chunk:
                chunk = chunk[file.write(chunk) :]
        self._place = file, offset

    def _rewound_file(self) -> io.FileIO:
        assert self._place
        file, offset = self._place
        file.seek(offset)
        return file


def _read(file: io.FileIO, into: memoryview) -> None:
    while into:
        if not (count := file.readinto(into)):
            raise EOFError("the copy of the model is incomplete")
        into = into[count:]


class CopyFile:
    """The file of one check. It has no name, so it goes when it is closed or the process ends."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self.has_refused = False
        """There has been no room for some copy."""

    def save(self, copies: Iterable[Copy]) -> bool:
        """Make these copies whole, if there is room for them all. Return whether they are whole."""
        wanted = list(dict.fromkeys(copy for copy in copies if not copy.is_whole))
        if not wanted:
            return True
        with Tolerating(OSError):  # the disk is full, or there is no folder to write to
            if sum(copy.span.size for copy in wanted) <= _SHARE_OF_ROOM * _room():
                self._file = self._file or tempfile.TemporaryFile(buffering=0, prefix="leakmagic-")  # noqa: SIM115
                for copy in wanted:
                    copy.append_to(self._file)
                return True
        self.has_refused = True
        return False

    def close(self) -> None:
        if self._file:
            self._file.close()


def _room() -> int:
    """Memory counts too: the folder may be in memory, and a file that cannot be cached is too slow to read each run."""
    return min(shutil.disk_usage(tempfile.gettempdir()).free, headroom.host_free())
