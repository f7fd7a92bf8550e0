"""The demo's ratings with counts and rates of earlier ratings as plain columns, so that rows can be shuffled.

The benchmarks of the gate and of retraining use this fixed table.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from ctrflow.cli.demo import ratings

HISTORY_LENGTH = 20  # how many of a user's last liked films are in `history`
RECENT_RATINGS = 10  # how many of a user's last ratings make `recent_like_rate`


class Rating(NamedTuple):
    """One user's rating of one film. Ratings sort by time."""

    timestamp: int  # seconds since 1970
    user: int
    movie: int
    year: float | None
    genres: str  # separated by |
    liked: bool  # whether the rating is at least 4 stars


def movielens() -> tuple[pa.Table, dict[str, Any]]:
    """Returns the table, and a config for it whose `data.path` is `logs`."""
    dense = {name: {"log": False} for name in ("year", "user_ratings", "user_like_rate", "recent_like_rate")}
    dense |= {name: {"log": False} for name in ("genre_like_rate", "movie_ratings", "movie_like_rate")}
    dense |= {"user_ratings": {}, "movie_ratings": {}}
    features = {"dense": dense, "categorical": ["movie"], "multi_hot": ["genres", "history"]}
    config = {
        "name": "movielens",
        "data": {"path": "logs", "label": "liked", "time": "timestamp"},
        "features": features | {"engine": "nvtabular" if find_spec("nvtabular") else "polars"},
    }
    return pa.Table.from_pylist(list(click_log(Rating(**row) for row in ratings().to_pylist()))), config


def click_log(ratings: Iterable[Rating]) -> Iterator[dict[str, Any]]:
    """Yields a row for each rating, in order of time, with counts and rates from strictly earlier ratings."""
    users: defaultdict[int, _User] = defaultdict(_User)
    movies: defaultdict[int, _Tally] = defaultdict(_Tally)
    # Ratings of the same second do not see each other: their order is not known.
    for _, group in groupby(sorted(ratings), key=lambda rating: rating.timestamp):
        moment = list(group)
        for rating in moment:
            user, movie = users[rating.user], movies[rating.movie]
            genres = [user.genres[genre] for genre in rating.genres.split("|")]
            yield rating._asdict() | {
                "history": "|".join(map(str, user.history)),
                "user_ratings": user.all.ratings,
                "user_like_rate": user.all.rate,
                "recent_like_rate": _Tally(len(user.recent), sum(user.recent)).rate,
                "genre_like_rate": _Tally(sum(g.ratings for g in genres), sum(g.likes for g in genres)).rate,
                "movie_ratings": movie.ratings,
                "movie_like_rate": movie.rate,
            }
        for rating in moment:
            users[rating.user].add(rating)
            movies[rating.movie].add(rating.liked)


@dataclass
class _Tally:
    ratings: int = 0
    likes: int = 0

    @property
    def rate(self) -> float:
        """The share of likes, smoothed towards one half while there are few ratings."""
        return round((self.likes + 1) / (self.ratings + 2), 4)

    def add(self, liked: bool) -> None:
        self.ratings, self.likes = self.ratings + 1, self.likes + liked


@dataclass
class _User:
    """What one user has rated so far."""

    all: _Tally = field(default_factory=_Tally)
    genres: defaultdict[str, _Tally] = field(default_factory=lambda: defaultdict(_Tally))
    recent: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT_RATINGS))
    history: deque[int] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))

    def add(self, rating: Rating) -> None:
        for tally in (self.all, *(self.genres[genre] for genre in rating.genres.split("|"))):
            tally.add(rating.liked)
        self.recent.append(rating.liked)
        if rating.liked:
            self.history.append(rating.movie)
