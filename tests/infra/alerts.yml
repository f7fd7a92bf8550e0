# For `promtool test rules`. Every rule fires on the server "ill", and none on the server "well".
rule_files: [../../infra/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ctrflow", instance="ill"}', values: 0x600}
      - {series: 'up{job="ctrflow", instance="well"}', values: 1x600}
      - {series: 'ctrflow_requests_total{instance="ill", status="200"}', values: 0+950x600}
      - {series: 'ctrflow_requests_total{instance="ill", status="503"}', values: 0+50x600}
      - {series: 'ctrflow_requests_total{instance="well", status="400"}', values: 0+999x600}
      - {series: 'ctrflow_requests_total{instance="well", status="500"}', values: 0+1x600}
      - {series: 'ctrflow_request_seconds_bucket{instance="ill", le="0.1"}', values: 0+90x600}
      - {series: 'ctrflow_request_seconds_bucket{instance="ill", le="0.5"}', values: 0+100x600}
      - {series: 'ctrflow_request_seconds_bucket{instance="ill", le="+Inf"}', values: 0+100x600}
      - {series: 'ctrflow_request_seconds_bucket{instance="well", le="0.1"}', values: 0+100x600}
      - {series: 'ctrflow_request_seconds_bucket{instance="well", le="+Inf"}', values: 0+100x600}
      - {series: 'ctrflow_stale{instance="ill"}', values: 1x600}
      - {series: 'ctrflow_stale{instance="well"}', values: 0x595 1x4}
      - {series: 'ctrflow_registry_up{instance="ill"}', values: 0x600}
      - {series: 'ctrflow_registry_up{instance="well"}', values: 1x595 0x4}
      - {series: 'ctrflow_worker_restarts_total{instance="ill"}', values: 0+1x600}
      - {series: 'ctrflow_worker_restarts_total{instance="well"}', values: 0x590 1x9}
      - {series: 'ctrflow_challenger_withdrawals_total{instance="ill"}', values: 0x590 1x9}
      - {series: 'ctrflow_challenger_withdrawals_total{instance="well"}', values: 1x600}
      - {series: 'ctrflow_unlogged_rows_total{instance="ill"}', values: 0+1x600}
      - {series: 'ctrflow_unlogged_rows_total{instance="well"}', values: 0x600}
      - {series: 'ctrflow_live_age_seconds{instance="ill"}', values: 0+60x600}
      - {series: 'ctrflow_live_lag_seconds{instance="ill"}', values: 300x600}
      - {series: 'ctrflow_live_age_seconds{instance="well"}', values: 3000x600}
      - {series: 'ctrflow_live_lag_seconds{instance="well"}', values: 3600x600}
      - {series: 'ctrflow_store_up{instance="ill"}', values: 0x600}
      - {series: 'ctrflow_store_up{instance="well"}', values: 1x597 0x2}
      - {series: 'ctrflow_ids_total{instance="ill", feature="user"}', values: 0+100x600}
      - {series: 'ctrflow_unknown_ids_total{instance="ill", feature="user"}', values: 0+10x540 5450+50x59}
      - {series: 'ctrflow_ids_total{instance="well", feature="user"}', values: 0+100x600}
      - {series: 'ctrflow_unknown_ids_total{instance="well", feature="user"}', values: 0+60x600}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 10h
        exp_samples: [{labels: '{instance="ill"}', value: 11}]
  - interval: 5m
    input_series:
      - {series: 'ctrflow_swaps_total{instance="ill"}', values: 3x2400}
      - {series: 'ctrflow_swaps_total{instance="well"}', values: 3x2000 4x399}
      - {series: 'ctrflow_swaps_total{instance="new"}', values: _x2000 0x399}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 8d
        exp_samples: [{labels: '{instance="ill"}', value: 1}]
