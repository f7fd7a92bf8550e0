"""Progress bars on a terminal, with a line for each piece of work that has lasted a while.

tqdm formats each line. Its own drawing leaves the cursor at the end of a bar, where the echo of Ctrl-C wraps
and strands the bar. Here the cursor rests at the start of the first bar, so one write erases them all.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from ctrflow.progress import Work, listening

DELAY_SECONDS = 2.0  # shorter work gets no bar
REDRAW_SECONDS = 0.2
MAX_COLUMNS = 100
_ERASE_LINE_END, _ERASE_BELOW, _UP = "\x1b[K", "\x1b[J", "\x1b[A"


@contextmanager
def showing_bars() -> Iterator[None]:
    """Shows progress on stderr during the block, if stderr is a terminal.

    Whatever is written to `sys.stderr` or `sys.stdout` meanwhile appears above the bars. So make logging
    handlers inside the block.
    """
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    bars = _Bars(sys.stderr)
    with ExitStack() as stack:
        stack.callback(bars.close)
        stack.enter_context(listening(bars.follow))
        stack.enter_context(redirect_stderr(_AboveBars(sys.stderr, bars)))
        if sys.stdout and sys.stdout.isatty():
            stack.enter_context(redirect_stdout(_AboveBars(sys.stdout, bars)))
        yield


def close_bars() -> None:
    """Erases any bars, and draws no more. A signal handler may call this."""
    if isinstance(sys.stderr, _AboveBars):
        sys.stderr.bars.close()


class _Bars:
    """The bars at the bottom of one terminal."""

    def __init__(self, terminal: TextIO) -> None:
        self._descriptor, self._encoding = terminal.fileno(), terminal.encoding
        self._lock = threading.RLock()  # a signal handler may interrupt the thread that holds it
        self._shown: list[Work] = []
        self._is_drawn = self._is_closed = self._is_mid_line = False

    def follow(self, work: Work) -> None:
        """Starts the thread that draws the bar of `work`."""
        threading.Thread(target=self._draw_until_ended, args=(work,), daemon=True).start()

    def write_above(self, stream: TextIO, text: str) -> int:
        """Writes `text` where the bars are. They come back below it, once its line has ended."""
        with self._lock:
            self._erase()
            written = stream.write(text)  # Python flushes a terminal's stream at the end of each line
            self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
            self._draw()
        return written

    def close(self) -> None:
        """Erases the bars for good."""
        with self._lock:
            self._is_closed = True
            self._erase()

    def _draw_until_ended(self, work: Work) -> None:
        if work.ended.wait(DELAY_SECONDS):
            return
        _line(work, MAX_COLUMNS, self._encoding)  # imports tqdm, which must not happen under the lock
        with self._lock:
            self._shown.append(work)
            self._draw()
        while not work.ended.wait(REDRAW_SECONDS):
            self._draw()
        self._draw()

    def _draw(self) -> None:
        with self._lock, suppress(OSError):  # the work goes on if the terminal has gone
            self._shown = [work for work in self._shown if not work.ended.is_set()]
            if not self._shown or self._is_closed or self._is_mid_line:
                self._erase()
                return
            columns = min(os.get_terminal_size(self._descriptor).columns or 80, MAX_COLUMNS) - 1
            lines = [_line(work, columns, self._encoding) for work in self._shown]
            frame = "\r" + f"{_ERASE_LINE_END}\n".join(lines) + _ERASE_BELOW + _UP * (len(lines) - 1) + "\r"
            self._is_drawn = True
            os.write(self._descriptor, frame.encode(self._encoding, "replace"))

    def _erase(self) -> None:
        if self._is_drawn:
            with suppress(OSError):
                os.write(self._descriptor, f"\r{_ERASE_BELOW}".encode())
            self._is_drawn = False


class _AboveBars:
    """Stands in for a terminal's stream, and keeps what is written to it apart from the bars."""

    def __init__(self, stream: TextIO, bars: _Bars) -> None:
        self._stream, self.bars = stream, bars

    def write(self, text: str) -> int:
        return self.bars.write_above(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _line(work: Work, columns: int, encoding: str) -> str:
    """The line of `work`, in at most this many columns. Without a total, it has only the words."""
    from tqdm import tqdm

    return tqdm.format_meter(
        work.share,
        total=1,
        elapsed=0,
        ncols=columns,
        prefix="".join(letter if letter.isprintable() else " " for letter in work.title),
        ascii=not encoding.lower().startswith("utf"),
        bar_format="{desc:9} |{bar}| {words}" if work.total else "{desc:9} {words}",
        words=f"{work.describe():48}",  # padded, so that the bar keeps its width as the words change
    )
