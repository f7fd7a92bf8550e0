"""Recognising the last row of a text file that was cut short, so that its error names the real fault."""

from dataclasses import dataclass

from ctrflow.data.sources.data_file import COPY_AGAIN
from ctrflow.errors import InputError, Remedy

_SIGN = "The file ends here without a line end, so it seems to be cut short."


@dataclass
class FileEnd:
    """What a reader has found out about the end of a text file."""

    is_open: bool = False  # whether the last line has been read, and has no line end
    last_row: int | None = None  # the number of the row on that line

    def note_rows(self, count: int) -> None:
        """Notes that the lines which have been read so far hold `count` rows."""
        if self.is_open:
            self.last_row = count

    def explain(self, error: InputError) -> InputError:
        """Returns a bad row's error, with another remedy if the file seems to be cut short in that row."""
        return as_cut_short(error) if self.last_row and error.row == self.last_row else error


def as_cut_short(error: InputError) -> InputError:
    """Returns an error at a file's open end, whose own remedy now applies only if the file is whole."""

    def worded(copy_again: str | None, own: str) -> str:
        return f"{_SIGN} {copy_again}" + f" If the file is whole: {own}" * bool(own)

    own = error.remedy
    remedy = Remedy(
        worded(COPY_AGAIN.owner, own.owner),
        worded(COPY_AGAIN.flags, own.flags or own.owner),
        own.client,
    )
    return InputError(error.cause, remedy, file=error.file, row=error.row, column=error.column)
