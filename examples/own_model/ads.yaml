name: ads
data:
  path: clicks.csv
  label: clicked
features:
  dense: [price]
  categorical: [user, city]
  multi_hot: [tags]
model:
  type: attention:FeatureAttention  # the class in attention.py, beside this file
  embedding_dim: 8
  options: {layers: 1}
