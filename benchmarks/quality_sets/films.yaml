name: films
data: {path: films-in-order.parquet, label: liked, time: time, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, year]
  categorical: [user, movie, gender, occupation]
  multi_hot: [genres]
  times: [time]
