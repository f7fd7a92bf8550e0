name: films-live
data: {path: films-in-order.parquet, label: liked, time: time, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, year]
  categorical: [user, movie, gender, occupation]
  multi_hot: [genres]
  times: [time]
  live:
    expiry: 1095d
    counters:
      - {by: user, windows: [6h, 1d, 7d, 30d, all]}
      - {by: movie, windows: [6h, 1d, 7d, 30d, all]}
      - {by: [user, genres], windows: [1d, 7d, 30d, all]}
    histories:
      past_movie: {of: movie, by: user}
