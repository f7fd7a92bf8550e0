name: videos
data: {path: videos.parquet, label: is_click, time: time_ms, split: [0.8, 0.1, 0.1]}
features:
  dense: [duration_ms, follow_user_num, fans_user_num, register_days]
  categorical: [user_id, video_id, author_id, tab, music_type, upload_type, user_active_degree]
  multi_hot: {tag: {separator: ","}}
  times: [time_ms]
