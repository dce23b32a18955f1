"""Finds the few lines of a log that may report a failure, without visiting the others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opforge.explain.lines import read_line

MAX_LINE_BYTES = 8000
"""Of a longer line, only this much around the alarming word is read."""

_BEFORE_BYTES = 16000
_AFTER_BYTES = 12000
_ENDING_LINES = 6

# A line without one of these is never shown to the rules. Each costs a pass over the log.
_ALARMS = (
    *(b"error", b"fatal", b"fail", b"exception:", b"killed", b"terminate", b"segmentation"),
    *(b"not ", b"n't ", b"no ", b"unable to", b"undefined", b"unsupported", b"invalid "),
    *(b"denied", b"quota", b"read-only", b"of memory", b"exhausted", b"mismatch"),
    *(b"require", b"compatible", b"compiled with", b"please ", b"missing"),
    *(b" too ", b"unknown ", b"disk space", b"[err", b"traceback (", b"core dumped"),
    b"panicked at",
)
UV_REASON = "╰─▶".encode()
"""uv puts this before the last of a chain of reasons."""
_OTHER_ALARMS = (UV_REASON, *map(str.encode, ("错误", "没有那个", "未定义", "找不到")))


@dataclass(frozen=True)
class Window:
    """A block of the log, `text[start:end]`, with some of the text on either side."""

    text: bytes
    start: int
    end: int
    last: bool

    def alarms(self) -> list[tuple[int, int]]:
        """The start and end of each alarming line, in order."""
        lower, stop = self.text.lower().replace(b"-werror", b"-w....."), self.end
        find, rfind = lower.find, lower.rfind
        spans: dict[int, tuple[int, int]] = {}
        for word in _ALARMS if lower.isascii() else _ALARMS + _OTHER_ALARMS:
            at = find(word, self.start, stop)
            while at >= 0:
                end = find(b"\n", at)
                if end not in spans:
                    start = rfind(b"\n", 0, at) + 1
                    if end - start <= MAX_LINE_BYTES:
                        spans[end] = start, end
                    else:
                        spans[end] = _excerpt(lower, start, at, end)
                at = find(word, end, stop)
        if self.last:
            spans |= {end: (start, end) for start, end in self._ending()}
        return sorted(spans.values())

    def _ending(self) -> Iterator[tuple[int, int]]:
        """The block's last lines, which are worth reading whatever their words."""
        end = self.text.find(b"\n", len(self.text.rstrip()))
        for _ in range(_ENDING_LINES):
            start = self.text.rfind(b"\n", 0, max(end, 0)) + 1
            if start >= self.start and 0 < end - start <= MAX_LINE_BYTES:
                yield start, end
            end = start - 1

    def lines_after(self, end: int) -> Iterator[tuple[int, int]]:
        """The start and end of the lines that follow, as far as an error's context goes."""
        limit = end + _AFTER_BYTES
        while (following := self.text.find(b"\n", end + 1, limit)) >= 0:
            yield end + 1, following
            end = following

    def last_lines(self, count: int) -> list[str]:
        """Those that are not blank, without their prefixes."""
        raw_lines = self.text.rstrip().rsplit(b"\n", 20 * count)[-20 * count :]
        lines = (read_line(raw[:MAX_LINE_BYTES]).text.strip() for raw in raw_lines)
        return [line for line in lines if line][-count:]

    def around(self, start: int, end: int) -> tuple[list[bytes], list[bytes]]:
        before = self.text[max(0, start - _BEFORE_BYTES) : start].split(b"\n")[:-1]
        after = self.text[end : end + _AFTER_BYTES].split(b"\n")[1:]
        return before, after


def _excerpt(lower: bytes, start: int, alarm: int, end: int) -> tuple[int, int]:
    at = max(lower.find(b"error: ", start, end), alarm)
    start = max(start, at - 300)
    return start, min(end, start + MAX_LINE_BYTES)


def windows(blocks: Iterable[bytes]) -> Iterator[Window]:
    before, block = b"", b""
    for following in blocks:
        if len(following) < _AFTER_BYTES and len(block) < 1 << 20:
            block += following
            continue
        if block:
            text = b"".join((before, block, following[:_AFTER_BYTES]))
            yield Window(text, len(before), len(before) + len(block), last=False)
            before = block[-_BEFORE_BYTES:]
        block = following
    yield Window(before + block, len(before), len(before) + len(block), last=True)


def of_job(job: str, raw_lines: Iterable[bytes]) -> Iterator[str]:
    """The lines that one job printed. A line without a prefix may be anyone's."""
    lines = (read_line(raw[:MAX_LINE_BYTES]) for raw in raw_lines)
    return (line.text for line in lines if line.job == job or not (job and line.job))
