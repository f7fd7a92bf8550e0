name: news
data: {path: news.parquet, label: clicked, time: impression_time, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, n_inview]
  categorical: [user_id, article_id, device_type, is_sso_user, gender, postcode, is_subscriber, context_article]
  times: {impression_time: {parts: [hour]}}
