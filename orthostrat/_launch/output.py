"""Carries the ranks' output to this process's stdout and stderr, a whole line at a time.

While a job runs nothing here blocks, so a reader that stalls cannot keep a failure or a signal
from being handled. It only makes the ranks wait, as it would a single program.
"""

import math
import os
import select
import stat
import time

_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 14
_BACKLOG_BYTES = 1 << 20
_LONGEST_LINE_BYTES = 1 << 26
_UNFINISHED_LINE_SECONDS = 0.1


class _Destination:
    """An open file that several sources share."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self.backlog = bytearray()
        self.broken = False
        # Anything but a file promises room for only this much when it polls as writable.
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._write_bytes = _BACKLOG_BYTES if is_file else select.PIPE_BUF
        self._line_owner: object = None
        self._line_is_bar = self._at_line_start = False
        self._status = b""

    def set_status(self, text: bytes) -> None:
        """Draw a line that the next text erases, unless another line is unfinished."""
        if text != self._status and self._line_owner is None and not self.broken:
            self.backlog += b"\r\x1b[K" + text
            self._status = text

    def add(self, source: object, text: bytes | bytearray) -> None:
        if self.broken or not text:
            return
        self.set_status(b"")
        if self._line_owner not in (None, source) and not self._is_redrawn_by(text):
            self.backlog += b"\n"
        self.backlog += text
        self._line_owner = None if text.endswith(b"\n") else source
        self._line_is_bar = b"\r" in text[text.rfind(b"\n") + 1 :]
        self._at_line_start = text.endswith(b"\r")

    def _is_redrawn_by(self, text: bytes | bytearray) -> bool:
        """One progress bar may draw over another, where any other text gets a new line."""
        starts_over = text.startswith(b"\r") or (self._at_line_start and text.endswith(b"\r"))
        return self._line_is_bar and starts_over

    def write_some(self) -> None:
        try:
            del self.backlog[: os.write(self.descriptor, self.backlog[: self._write_bytes])]
        except BlockingIOError:
            pass
        except OSError:
            self.broken = True
            self.backlog.clear()


class Source:
    """A pipe from one rank's stdout or stderr."""

    def __init__(self, destination: _Destination) -> None:
        self.destination = destination
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self.closed = False
        self.is_muted = False
        """Only `tail` gets what comes."""
        self.tail = b""
        """The last few kilobytes that came."""
        self.show_at = math.inf
        """When to show the unfinished line, if it is a prompt or a progress bar."""
        self._line = bytearray()

    def read(self, limit: int = _READ_BYTES) -> None:
        """Take in what has come, up to `limit` bytes."""
        if self.closed:
            return
        try:
            data = os.read(self.descriptor, limit)
        except BlockingIOError:
            return
        if not data:
            self.close()
            return
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._line += lines + newline
            self.show()
        self._line += rest
        if len(self._line) >= _LONGEST_LINE_BYTES:
            self.show()
        elif rest and (self.destination.is_terminal or b"\r" in rest):
            self.show_at = min(self.show_at, time.monotonic() + _UNFINISHED_LINE_SECONDS)

    def drain(self) -> None:
        """Take in all that the pipe holds. A grandchild may keep it open, so expect no end."""
        self.read(_BACKLOG_BYTES)
        self.read()  # If the end has come, this frees the descriptor.
        self.show()

    def show(self) -> None:
        """Pass on whatever is held back."""
        if not self.is_muted:
            self.destination.add(self, self._line)
        self._line.clear()
        self.show_at = math.inf

    def close(self) -> None:
        """Pass on the rest and close the pipe."""
        if not self.closed:
            self.closed = True
            self.show()
            os.close(self.descriptor)


class OutputForwarder:
    """All the pipes of one job."""

    def __init__(self) -> None:
        self._stdout = _Destination(1)
        # Lines of both kinds must keep clear of each other when they end up in one place.
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else _Destination(2)
        self.sources: list[Source] = []

    def open(self) -> tuple[Source, Source]:
        """Make a rank's stdout and stderr. The caller closes each `write_end`."""
        pair = Source(self._stdout), Source(self._stderr)
        self.sources += pair
        return pair

    def say(self, line: str) -> None:
        """Add a line of our own to stderr."""
        self._stderr.add(self, os.fsencode(line) + b"\n")

    def set_status(self, line: str) -> None:
        """Show progress on stderr's last line, if that is a terminal. "" erases it."""
        if self._stderr.is_terminal:
            columns = os.get_terminal_size(self._stderr.descriptor).columns or 80
            self._stderr.set_status(line[: columns - 1].encode())

    def pump(self, until: float, wake_on: list[int]) -> None:
        """Wait for output to move, a descriptor to be readable or a time, and move what can be."""
        poll = select.poll()
        for descriptor in wake_on:
            poll.register(descriptor, select.POLLIN)
        for source in self.sources:
            if source.destination.broken:
                source.close()  # The rank now gets a broken pipe, as it would on its own.
            if not source.closed and len(source.destination.backlog) < _BACKLOG_BYTES:
                poll.register(source.descriptor, select.POLLIN)
            until = min(until, source.show_at)
        destinations = [each for each in {self._stdout, self._stderr} if each.backlog]
        for destination in destinations:
            poll.register(destination.descriptor, select.POLLOUT)

        ready = dict(poll.poll(1000 * min(max(until - time.monotonic(), 0), 3600)))
        for source in self.sources:
            if source.descriptor in ready:
                source.read()
            if source.show_at <= time.monotonic():
                source.show()
        for destination in destinations:
            if destination.descriptor in ready:
                destination.write_some()

    def close_sources(self) -> None:
        """Take in the last output, once nothing is left that could write more."""
        for source in self.sources:
            source.drain()
            source.close()

    def finish(self) -> None:
        """Block until everything is written."""
        while self._stdout.backlog or self._stderr.backlog:
            self.pump(math.inf, [])
