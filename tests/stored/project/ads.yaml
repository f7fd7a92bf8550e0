name: ads
data:
  path: logs
  label: clicked
  time: time
  join: [{path: users.csv, key: user}]
features:
  engine: polars
  automatic: false
  dense:
    price: {buckets: 4, scale: minmax, clip: [0, 100]}
    age: {buckets: [30, 50], log: false}
  categorical:
    user: {unknown_buckets: 3, count: true, target: true}
    city: {vocabulary: tags}
  multi_hot:
    tags: {last: 5}
  times:
    time: {time_format: s, zone: Europe/Oslo}
  crosses: [{columns: [user, city], hash: 20}]
model: {embedding_dim: 4, hidden: [8], cross_rank: 2}
train: {epochs: 3, batch_size: 64, learning_rate: 0.01, device: cpu}
cache: {enabled: true}
serving: {tables: int8}
