# Will this user rate this film 4 stars or more?
# Ratings: MovieLens, by GroupLens Research, for non-commercial use.
name: movielens
data:
  path: ratings.parquet
  label: liked
  time: timestamp
features:
  dense:
    year: {log: false}
  # The user's id is no feature: split by time, most test rows come from users that training never saw.
  # Their earlier ratings describe them instead.
  categorical: [movie]
  multi_hot: [genres]
  live:
    lag: 1s          # people rate film after film, so the last seconds matter
    expiry: 10000d   # the log spans 21 years
    counters:
      - {by: user, windows: [30s, 5min, 1d, all]}
      - {by: movie, windows: [all]}
      - {by: [user, genres], windows: [all]}
    histories:
      liked_films: {of: movie, by: user, where: liked, last: 20}
