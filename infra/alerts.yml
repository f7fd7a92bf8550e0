groups:
  - name: ctrflow
    rules:
      - alert: CtrflowServerDown
        expr: up{job="ctrflow"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The model server does not answer, or has no champion yet."}
      - alert: CtrflowRequestsFail
        expr: |
          sum without (protocol, status) (rate(ctrflow_requests_total{status=~"5.."}[5m]))
            / sum without (protocol, status) (rate(ctrflow_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 1% of requests fail, or are refused under load."}
      - alert: CtrflowSlow
        expr: histogram_quantile(0.99, sum without (protocol) (rate(ctrflow_request_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "One request in a hundred takes over 100 ms."}
      - alert: CtrflowChampionNotLoaded
        expr: ctrflow_stale == 1
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The champion cannot be loaded, so an earlier version is serving."}
      - alert: CtrflowRegistryDown
        expr: ctrflow_registry_up == 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "The server cannot reach MLflow, and would miss a promotion or a rollback."}
      - alert: CtrflowWorkersRestart
        expr: increase(ctrflow_worker_restarts_total[30m]) > 2
        labels: {severity: ticket}
        annotations: {summary: "Workers of the model server keep dying."}
      - alert: CtrflowChallengerWithdrawn
        expr: increase(ctrflow_challenger_withdrawals_total[30m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "The server withdrew a challenger that failed or was slow."}
      - alert: CtrflowUnknownIdsRose
        expr: |
          sum without (version) (rate(ctrflow_unknown_ids_total[30m])) / sum without (version) (rate(ctrflow_ids_total[30m]))
            > 0.2 + sum without (version) (rate(ctrflow_unknown_ids_total[6h] offset 1h))
              / sum without (version) (rate(ctrflow_ids_total[6h] offset 1h))
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "The share of unknown ids in {{ $labels.feature }} rose by over 20 points."}
      - alert: CtrflowRequestLogLosesRows
        expr: increase(ctrflow_unlogged_rows_total[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "Rows do not reach the request log. Its disk may be full."}
      - alert: CtrflowLiveFeaturesAreStale
        expr: ctrflow_live_age_seconds > ctrflow_live_lag_seconds + 900
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Events have stopped coming, so the model ranks by stale live features."}
      - alert: CtrflowStoreDown
        expr: ctrflow_store_up == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "The server cannot reach its store, and refuses events."}
      - alert: CtrflowModelIsOld
        expr: increase(ctrflow_swaps_total[7d]) == 0 and ctrflow_swaps_total offset 7d
        labels: {severity: ticket}
        annotations: {summary: "No new champion in a week. Retrains fail, or the gate refuses them."}
