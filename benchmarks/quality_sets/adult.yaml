name: adult
data: {path: adult.csv.gz, label: rich}
features:
  dense: [age, fnlwgt, edunum, gain, loss, hours]
  categorical: [work, edu, marital, job, rel, race, sex, country]
