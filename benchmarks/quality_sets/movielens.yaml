name: movielens
data: {path: movielens.csv.gz, label: liked, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, year]
  categorical: [user, item, sex, job, zip]
  multi_hot: [genres]
