"""Progress bars, from the real `main` on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from select import select

import pytest

# `ctrflow run`, with a command that does what each line of its stdin says.
PROGRAM = """
import logging, sys
from contextlib import ExitStack
from ctrflow import CtrflowError
from ctrflow import progress_bars as bars
from ctrflow.cli import commands, main
from ctrflow.progress import progress

def run(config, as_json):
    "Follow stdin."
    log = logging.getLogger("ctrflow.stage")
    with ExitStack() as stack:
        advance = stack.enter_context(progress("split: {reading}", 8000))
        advance(2000)
        names = globals() | locals()  # each line sees what earlier ones have set
        for line in sys.stdin:
            exec(line, names)
    print("result")

bars.DELAY_SECONDS, bars.REDRAW_SECONDS = float(sys.argv.pop(1)), 0.01
commands.run = run
sys.exit(main.main())
"""
BAR = r"split: \{reading\} \|█+.? +\| 2,000 of 8,000 rows, \d\d:\d\d left"


def command(delay=0, *flags):
    return [sys.executable, "-c", PROGRAM, str(delay), "run", "ads.yaml", *flags]


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.written = process, descriptor, b""

    def do(self, code):
        self.process.stdin.write(f"{code}\n".encode())
        self.process.stdin.flush()

    def _read(self):
        assert select([self._descriptor], [], [], 60)[0], self.lines
        with suppress(OSError):  # Linux's way to say that the other end has closed
            self.written += (piece := os.read(self._descriptor, 4096))
            return piece

    def wait_until_it_shows(self, *patterns):
        while not re.fullmatch("\n".join(patterns), "\n".join(self.lines)):
            assert self._read(), self.lines

    def finish(self):
        self.process.stdin.close()
        while self._read():
            pass
        return self.process.wait(), self.lines

    @property
    def lines(self):
        """The lines that a terminal shows after what was written."""
        lines, row, column = [""], 0, 0
        for piece in re.findall(r"\x1b\[.|.|\n", self.written.decode(errors="replace")):
            if piece == "\r":
                column = 0
            elif piece in ("\n", "\x1b[A"):
                row += 1 if piece == "\n" else -1
                lines += [""] * (row == len(lines))
            elif piece in ("\x1b[K", "\x1b[J"):
                lines[row] = lines[row][:column]
                lines = lines[: row + 1] if piece == "\x1b[J" else lines
            else:
                lines[row] = lines[row][:column].ljust(column) + piece + lines[row][column + 1 :]
                column += 1
        return "\n".join(line.rstrip() for line in lines).rstrip().splitlines()


@contextmanager
def on_a_terminal(words, columns=100, **variables):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | variables
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)


def test_bars_stay_below_all_other_output_and_vanish_at_the_end():
    with on_a_terminal(command()) as terminal:
        terminal.wait_until_it_shows(BAR)
        terminal.do("log.info('a log line'); print('a', 'score'); print('a warning', file=sys.stderr)")
        above = ["a log line", "a score", "a warning"]
        terminal.wait_until_it_shows(*above, BAR)
        terminal.do("inner = progress('inner', None); inner.__enter__()(7); log.info('more')")
        terminal.wait_until_it_shows(*above, "more", BAR, r"inner +7 rows, \d\d:\d\d so far")
        terminal.do("inner.__exit__(None, None, None)")
        terminal.wait_until_it_shows(*above, "more", BAR)
        assert terminal.finish() == (0, [*above, "more", "result"])


def test_an_error_leaves_only_its_message():
    with on_a_terminal(command()) as terminal:
        terminal.wait_until_it_shows(BAR)
        terminal.do("raise CtrflowError('It broke.')")
        assert terminal.finish() == (1, ["ctrflow: It broke."])


def test_ctrl_c_leaves_no_bar():
    with on_a_terminal(command()) as terminal:
        terminal.wait_until_it_shows(BAR)
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.finish() == (130, ["", "Stopping."])


def test_a_bar_fits_a_narrow_terminal_that_has_only_ascii():
    with on_a_terminal(command(), columns=40, PYTHONIOENCODING="ascii") as terminal:
        terminal.wait_until_it_shows(r"split: \{reading\} \|.\| 2,000 of 8,000 row")
        assert terminal.written.isascii()


# Any thread that would draw a bar has had time to do so after this.
PAUSE = "import time, tqdm; time.sleep(0.3); log.info('a log line')"


@pytest.mark.parametrize(
    ("words", "variables"),
    [(command(3600), {}), (command(0, "--json"), {}), (command(), {"TERM": "dumb"})],
    ids=["short work", "json", "dumb terminal"],
)
def test_no_bar(words, variables):
    with on_a_terminal(words, **variables) as terminal:
        terminal.do(PAUSE)
        assert (terminal.finish()[0], terminal.written) == (0, b"a log line\r\nresult\r\n")


def test_no_bar_in_a_pipe():
    ended = subprocess.run(command(), input=PAUSE.encode(), capture_output=True, check=True)
    assert (ended.stdout, ended.stderr) == (b"result\n", b"a log line\n")


def test_no_bar_in_a_python_program():
    code = "import time, ctrflow.progress_bars as b, ctrflow.progress as p; b.DELAY_SECONDS = 0\n"
    with on_a_terminal(
        [sys.executable, "-c", f"{code}with p.progress('train', 1): time.sleep(0.3)"]
    ) as terminal:
        assert (terminal.finish()[0], terminal.written) == (0, b"")
