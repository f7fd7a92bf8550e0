"""The limits on a request, and how an error becomes a status and a message for the client."""

from ctrflow.errors import CtrflowError, InputError

MAX_BODY_BYTES = 32 << 20
MAX_ROWS = 100_000
MAX_VALUES = 5_000_000  # as sent, and also as rows times columns
MAX_DEPTH = 200  # of nested JSON
MAX_ID_LENGTH = 128  # of a request's id, in characters
MAX_HEADER_BYTES, MAX_HEADERS = 32 << 10, 200
HEADER_SECONDS, BODY_SECONDS = 10, 30
IDLE_SECONDS = 75  # longer than load balancers keep a connection, so they never reuse one that is closing


class Refusal(CtrflowError):
    """A request that is refused with an HTTP status of its own. Other bad input gets 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    """Returns the HTTP status for a request that failed with this error."""
    return error.status if isinstance(error, Refusal) else 400 if isinstance(error, InputError) else 500


def message_of(error: Exception) -> str:
    """Returns the message for the client. Only ctrflow's own errors are shown to clients."""
    if isinstance(error, CtrflowError):
        return error.message("client") if isinstance(error, InputError) else str(error)
    return "The server failed. Its log has the cause."


def too_large() -> Refusal:
    """Returns the error for a body of more than MAX_BODY_BYTES."""
    return Refusal(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send several requests.")


def too_slow() -> Refusal:
    """Returns the error for a body that took more than BODY_SECONDS to arrive."""
    return Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.")


def check_rows(rows: int, where: str) -> None:
    """Raises InputError for more than MAX_ROWS rows. `where` is the subject of the message."""
    if rows > MAX_ROWS:
        raise InputError(f"{where} has {rows:,} rows, and the limit is {MAX_ROWS:,}. Send several requests.")


def check_values(values: int, where: str) -> None:
    """Raises InputError for more than MAX_VALUES values. `where` is the subject of the message."""
    if values > MAX_VALUES:
        raise InputError(
            f"{where} has over {MAX_VALUES:,} values, which is the limit. Send several requests."
        )


def check_id(given: object, where: str) -> str | None:
    """Returns a request's id, or None if it has none. The id must be fit to send back in a header."""
    if given is None or given == "":
        return None
    if isinstance(given, str) and len(given) <= MAX_ID_LENGTH and given.isascii() and given.isprintable():
        return given
    raise InputError(f"{where} must be text of at most {MAX_ID_LENGTH} printable ASCII characters.")
