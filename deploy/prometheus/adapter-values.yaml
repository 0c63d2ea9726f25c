# Values for the prometheus-adapter chart. They give the vecreduce chart's autoscaler its metric:
# the mean time that a pod's requests waited for a batch, which is 0 while it has none.
rules:
  custom:
    - seriesQuery: vecreduce_stage_seconds_count{stage="queue",namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: vecreduce_queue_seconds
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(vecreduce_stage_seconds_sum{stage="queue",<<.LabelMatchers>>}[2m]))
        / clamp_min(
        sum by (<<.GroupBy>>) (rate(vecreduce_stage_seconds_count{stage="queue",<<.LabelMatchers>>}[2m])),
        1e-9)
