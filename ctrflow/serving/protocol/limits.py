"""What a request may hold, and the error that refuses one with a status of its own."""

from ctrflow.errors import CtrflowError, InputError
from ctrflow.serving.protocol.advice import for_client

MAX_BODY_BYTES = 32 << 20
MAX_ROWS = 100_000
MAX_VALUES = 5_000_000  # as sent, and also as rows times columns
MAX_DEPTH = 200
MAX_ID_LENGTH = 128
MAX_HEADER_BYTES, MAX_HEADERS = 32 << 10, 200
HEADER_SECONDS, BODY_SECONDS = 10, 30
IDLE_SECONDS = 75  # longer than load balancers keep a connection, so they never reuse one that is closing


class Refusal(CtrflowError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, Refusal) else 400 if isinstance(error, InputError) else 500


def message_of(error: Exception) -> str:
    """Only our own errors are written for clients."""
    if isinstance(error, CtrflowError):
        return for_client(str(error)) if isinstance(error, InputError) else str(error)
    return "The server failed. Its log has the cause."


def too_large() -> Refusal:
    return Refusal(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send several requests.")


def too_slow() -> Refusal:
    return Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.")


def check_rows(rows: int, where: str) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{where} has {rows:,} rows, and the limit is {MAX_ROWS:,}. Send several requests.")


def check_values(values: int, where: str) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"{where} has over {MAX_VALUES:,} values, which is the limit. Send several requests."
        )


def check_id(given: object, where: str) -> str | None:
    """It is sent back in a header."""
    if given is None or given == "":
        return None
    if isinstance(given, str) and len(given) <= MAX_ID_LENGTH and given.isascii() and given.isprintable():
        return given
    raise InputError(f"{where} must be text of at most {MAX_ID_LENGTH} printable ASCII characters.")
