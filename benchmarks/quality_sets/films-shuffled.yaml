name: films-shuffled
data: {path: films-shuffled.parquet, label: liked, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, year]
  categorical: [user, movie, gender, occupation]
  multi_hot: [genres]
