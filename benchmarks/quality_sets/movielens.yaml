name: movielens
data: {path: movielens.csv.gz, label: liked}
features:
  dense: [age, year]
  categorical: [user, item, sex, job, zip]
  multi_hot: [genres]
