# Will this user rate this film 4 stars or more?
# Ratings: MovieLens, by GroupLens Research, for non-commercial use.
name: movielens
data:
  path: ratings.parquet
  label: liked
  time: timestamp
features:
  # Counts and rates cover strictly earlier ratings. The user's id is no feature: split by time,
  # most test rows come from users that training never saw, so their past has to describe them.
  dense:
    year: {log: false}
    user_ratings:
    user_like_rate: {log: false}
    recent_like_rate: {log: false}
    genre_like_rate: {log: false}
    movie_ratings:
    movie_like_rate: {log: false}
  categorical: [movie]
  multi_hot: [genres, history]   # history: the last 20 films that the user liked
