name: adult
data: {path: adult.csv.gz, label: rich, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, fnlwgt, edunum, gain, loss, hours]
  categorical: [work, edu, marital, job, rel, race, sex, country]
