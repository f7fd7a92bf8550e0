# The pipeline that compose.yaml and the Kubernetes manifests run by default. Put your own columns here.
name: ads
data:
  path: s3://logs/ads/
  label: clicked
  time: time
features:
  dense: [price]
  categorical: [user, city]
  multi_hot: [tags]
monitor:
  traffic: /traffic        # the folder in which the servers keep their history of requests
schedule:
  cron: "0 3 * * *"        # retrain
  monitor: "30 * * * *"
  clean: "0 5 * * 0"
