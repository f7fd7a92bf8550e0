name: news-live
data: {path: news.parquet, label: clicked, time: impression_time, split: [0.8, 0.1, 0.1]}
features:
  dense: [age, n_inview]
  categorical: [user_id, article_id, device_type, is_sso_user, gender, postcode, is_subscriber, context_article]
  times: {impression_time: {parts: [hour]}}
  live:
    counters:
      - {by: user_id, windows: [10min, 1h, 6h, 1d, all]}
      - {by: article_id, windows: [10min, 1h, 6h, 1d, all]}
      - {by: [user_id, article_id], windows: [1h, 1d, all]}
    histories:
      past_article_id: {of: article_id, by: user_id}
