"""The store for several servers: a Valkey or Redis server.

A model's keys begin with `ctrflow:{NAME}:`. `marks` and `log` are hashes, `positions` is the sorted set of
the log's fields, and `keys` is the sorted set of the entries' keys by position. Each group of notes is a
hash. Scripts make each change atomic.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import InputError, refuse_newer_format
from ctrflow.serving.live.store import PAGE_BYTES, STORE, Entry, Marks, Notes, StoreDown

FORMAT = 1
QUICK_SECONDS, SLOW_SECONDS = 0.25, 10  # the timeouts of `marks`, which a request waits for, and of the rest

# Each script takes `marks`, `positions`, `log` and `keys`. Positions are passed on as text, since Lua would
# write a large number with an exponent.
_APPEND = f"""
    if redis.call('zscore', KEYS[4], ARGV[5]) then return end
    redis.call('hsetnx', KEYS[1], 'identity', ARGV[3])
    redis.call('hsetnx', KEYS[1], 'format', {FORMAT})
    redis.call('hincrby', KEYS[1], 'head', #ARGV[1])
    local position = redis.call('hget', KEYS[1], 'head')
    redis.call('zadd', KEYS[2], position, position)
    redis.call('hset', KEYS[3], position, ARGV[1])
    if ARGV[5] ~= '' then redis.call('zadd', KEYS[4], position, ARGV[5]) end
    if ARGV[4] == '1' then redis.call('hset', KEYS[1], 'urgent', position) end
    if tonumber(ARGV[2]) > tonumber(redis.call('hget', KEYS[1], 'newest') or 0) then
        redis.call('hset', KEYS[1], 'newest', ARGV[2])
    end
"""
_READ = f"""
    local entries = {{}}
    local positions = redis.call('zrangebyscore', KEYS[2], '(' .. ARGV[1], '+inf', 'limit', 0, 2000)
    for _, position in ipairs(positions) do
        table.insert(entries, {{position, redis.call('hget', KEYS[3], position)}})
        if tonumber(position) >= tonumber(positions[1]) + {PAGE_BYTES} then break end
    end
    return entries
"""
_REPLACE = """
    if redis.call('hexists', KEYS[3], ARGV[1]) == 1 then redis.call('hset', KEYS[3], ARGV[1], ARGV[2]) end
"""
_TRIM = """
    if tonumber(ARGV[1]) > tonumber(redis.call('hget', KEYS[1], 'trimmed') or 0) then
        redis.call('hset', KEYS[1], 'trimmed', ARGV[1])
    end
    for _, position in ipairs(redis.call('zrangebyscore', KEYS[2], '-inf', ARGV[1])) do
        redis.call('hdel', KEYS[3], position)
    end
    redis.call('zremrangebyscore', KEYS[2], '-inf', ARGV[1])
    redis.call('zremrangebyscore', KEYS[4], '-inf', ARGV[1])
"""


class ValkeyStore:
    """A `Store` for the model with this name, in the server at `url`."""

    def __init__(self, url: str, model: str) -> None:
        self._name, self._prefix = without_secrets(url), f"ctrflow:{{{model}}}:"
        self._keys = [self._prefix + key for key in ("marks", "positions", "log", "keys")]
        try:
            self._quick, self._client = (_client(url, seconds) for seconds in (QUICK_SECONDS, SLOW_SECONDS))
        except ValueError:  # its text may quote the password
            raise InputError(
                f"The store's URL, {self}, cannot be read. Escape its password as in a URL."
            ) from None

    def __str__(self) -> str:
        return self._name

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            # A failed transaction's text quotes its command, with the events in it, before the cause.
            cause = str(error).rpartition("caused error: ")[2].rstrip(".")
            advice = f" Give its URL, with the password, in {STORE}." * isinstance(
                error, redis.AuthenticationError
            )
            raise StoreDown(f"The store {self} cannot be used: {cause}.{advice}") from error

    def _run(self, script: str, *arguments: Any) -> Any:
        with self._explaining():
            return self._client.eval(script, len(self._keys), *self._keys, *arguments)

    def marks(self) -> Marks:
        with self._explaining():
            identity, *positions, newest, version = self._quick.hmget(self._keys[0], *Marks._fields, "format")
        refuse_newer_format(f"The store {self}", int(version or FORMAT), FORMAT)
        head, urgent, trimmed = (int(position or 0) for position in positions)
        return Marks((identity or b"").decode(), head, urgent, trimmed, float(newest or 0))

    def append(
        self,
        data: bytes,
        newest: float,
        notes: Mapping[str, Notes] = {},
        is_urgent: bool = True,
        key: str = "",
    ) -> None:
        with self._explaining(), self._client.pipeline() as transaction:
            transaction.eval(
                _APPEND, len(self._keys), *self._keys, data, newest, secrets.token_hex(8), int(is_urgent), key
            )
            self._set_notes(transaction, notes)

    def read(self, after: int) -> list[Entry]:
        return [Entry(int(position), data) for position, data in self._run(_READ, after)]

    def replace(self, entry: Entry) -> None:
        self._run(_REPLACE, *entry)

    def trim(self, until: int) -> None:
        self._run(_TRIM, until)

    def notes(self, group: str) -> dict[str, bytes]:
        with self._explaining():
            return {name.decode(): data for name, data in self._client.hgetall(self._group(group)).items()}

    def write_notes(self, notes: Mapping[str, Notes], clear: str | None = None) -> None:
        with self._explaining(), self._client.pipeline() as transaction:
            if clear:
                transaction.delete(self._group(clear))
            self._set_notes(transaction, notes)

    def purge(self) -> None:
        with self._explaining(), suppress(redis.ResponseError):  # a hosted server may not allow this
            self._client.bgrewriteaof()

    def _group(self, group: str) -> str:
        return f"{self._prefix}notes:{group}"

    def _set_notes(self, transaction: Any, notes: Mapping[str, Notes]) -> None:
        """Adds the notes to a transaction, and executes it."""
        for group, named in notes.items():
            for name, data in named.items():
                transaction.hset(self._group(group), name, data)
        transaction.execute()


def _client(url: str, seconds: float) -> Any:
    """Returns a client that never repeats a command, since an append whose answer was lost may have been
    made.
    """
    return redis.Redis.from_url(
        url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
        socket_timeout=seconds,
        socket_connect_timeout=seconds,
        retry=Retry(NoBackoff(), 0),
        protocol=2,
    )
