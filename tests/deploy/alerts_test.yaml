# For `promtool test rules`. Each alert must fire for the server "sick" and for no other.
rule_files: [../../deploy/prometheus/alerts.yaml]

tests:
  - name: down, but not during a short restart
    interval: 1m
    input_series:
      - {series: 'up{job="vecreduce",instance="sick"}', values: 0x20}
      - {series: 'up{job="vecreduce",instance="loading"}', values: 1x5 0x5 1x10}
      - {series: 'up{job="other",instance="other"}', values: 0x20}
    alert_rule_test:
      - alertname: VecreduceDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: vecreduce, instance: sick}
            exp_annotations: &down
              summary: A server cannot be scraped, or there is none.
              description: Its last log line says why it did not start.

  - name: no server at all
    interval: 1m
    alert_rule_test:
      - alertname: VecreduceDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: vecreduce}
            exp_annotations: *down

  - name: restarts, but not one upgrade
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="vecreduce",instance="sick"}', values: 1x3 2x3 3x3}
      - {series: 'process_start_time_seconds{job="vecreduce",instance="well"}', values: 1x3 2x7}
    alert_rule_test:
      - alertname: VecreduceRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: vecreduce, instance: sick}
            exp_annotations:
              summary: The server restarted 2 times in 30 minutes.
              description: Exit status 3 is a lost GPU, and 137 is usually the container's memory limit.

  - name: the server's errors, but not its callers'
    interval: 1m
    input_series:
      - series: grpc_server_handled_total{job="vecreduce",instance="sick",grpc_code="OK"}
        values: 0+98x20
      - series: grpc_server_handled_total{job="vecreduce",instance="sick",grpc_code="Internal"}
        values: 0+2x20
      - series: grpc_server_handled_total{job="vecreduce",instance="well",grpc_code="NotFound"}
        values: 0+1000x20
      - series: grpc_server_handled_total{job="vecreduce",instance="well",grpc_code="Internal"}
        values: 0+2x20
      - series: grpc_server_handled_total{job="vecreduce",instance="idle",grpc_code="Internal"}
        values: 7x20
    alert_rule_test:
      - alertname: VecreduceErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: sick}
            exp_annotations:
              summary: 2% of calls fail or time out.
              description: The dashboard's Errors panel shows the codes.

  - name: calls on a Stream count as others do
    interval: 1m
    input_series:
      - series: grpc_server_handled_total{job="vecreduce",instance="sick",grpc_method="Reduce",grpc_code="OK"}
        values: 0+97x20
      - series: vecreduce_stream_calls_total{job="vecreduce",instance="sick",operation="Reduce",grpc_code="Internal"}
        values: 0+3x20
      - series: grpc_server_handled_total{job="vecreduce",instance="well",grpc_method="Reduce",grpc_code="Internal"}
        values: 0+2x20
      - series: vecreduce_stream_calls_total{job="vecreduce",instance="well",operation="Reduce",grpc_code="OK"}
        values: 0+1000x20
    alert_rule_test:
      - alertname: VecreduceErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: sick}
            exp_annotations:
              summary: 3% of calls fail or time out.
              description: The dashboard's Errors panel shows the codes.

  - name: slow calls, but not Cluster or a long Stream
    interval: 1m
    input_series:
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="sick",grpc_type="unary",grpc_method="Reduce",le="2.5"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="sick",grpc_type="unary",grpc_method="Reduce",le="+Inf"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="unary",grpc_method="Reduce",le="1"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="unary",grpc_method="Reduce",le="+Inf"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="unary",grpc_method="Cluster",le="60"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="unary",grpc_method="Cluster",le="+Inf"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="bidi_stream",grpc_method="Stream",le="60"}
        values: 0+9x20
      - series: grpc_server_handling_seconds_bucket{job="vecreduce",instance="well",grpc_type="bidi_stream",grpc_method="Stream",le="+Inf"}
        values: 0+9x20
    alert_rule_test:
      - alertname: VecreduceSlowCalls
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, grpc_method: Reduce}
            exp_annotations:
              summary: The p99 of Reduce is over a second.
              description: The dashboard's stage panels show where the time goes.

  - name: long waits, but not long kernels
    interval: 1m
    input_series:
      - series: vecreduce_stage_seconds_bucket{job="vecreduce",instance="sick",stage="queue",le="0.25"}
        values: 0+9x20
      - series: vecreduce_stage_seconds_bucket{job="vecreduce",instance="sick",stage="queue",le="+Inf"}
        values: 0+9x20
      - series: vecreduce_stage_seconds_bucket{job="vecreduce",instance="well",stage="kernel",le="0.25"}
        values: 0+9x20
      - series: vecreduce_stage_seconds_bucket{job="vecreduce",instance="well",stage="kernel",le="+Inf"}
        values: 0+9x20
    alert_rule_test:
      - alertname: VecreduceQueueing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: The p99 of the wait for a batch is over 100 ms.
              description: The device is saturated. Add replicas.

  - name: lasting shedding, but not one burst; and any call out of memory
    interval: 1m
    input_series:
      - series: vecreduce_rejected_total{job="vecreduce",instance="sick",reason="queue_full"}
        values: 0+180x20
      - series: vecreduce_rejected_total{job="vecreduce",instance="well",reason="queue_full"}
        values: 0x9 500x10
      - series: vecreduce_rejected_total{job="vecreduce",instance="well",reason="too_large"}
        values: 0+180x20
      - series: vecreduce_rejected_total{job="vecreduce",instance="sick",reason="out_of_memory"}
        values: 0x9 1x10
      - series: vecreduce_rejected_total{job="vecreduce",instance="well",reason="out_of_memory"}
        values: 3x20
    alert_rule_test:
      - alertname: VecreduceShedding
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: sick}
            exp_annotations:
              summary: The queue is full, and 3 calls a second are refused.
              description: Add replicas. If the load comes in bursts, raise --max_queue_bytes.
      - alertname: VecreduceOutOfMemory
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: Calls within the limits failed for lack of memory.
              description: Lower --max_queue_bytes or --max_resident_bytes, or stop sharing the GPU.

  - name: each namespace against its own quota, and the token file
    interval: 1m
    input_series:
      - {series: 'vecreduce_namespace_bytes{job="vecreduce",space="sick"}', values: 95x20}
      - {series: 'vecreduce_namespace_bytes{job="vecreduce",space="well"}', values: 95x20}
      - {series: 'vecreduce_namespace_limit_bytes{job="vecreduce",space="sick"}', values: 100x20}
      - {series: 'vecreduce_namespace_limit_bytes{job="vecreduce",space="well"}', values: 200x20}
      - {series: 'vecreduce_token_file_damaged{job="vecreduce",instance="sick"}', values: 1x20}
      - {series: 'vecreduce_token_file_damaged{job="vecreduce",instance="well"}', values: 1 0x19}
    alert_rule_test:
      - alertname: VecreduceQuotaFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: vecreduce, space: sick}
            exp_annotations:
              summary: The namespace sick takes 95% of its quota.
              description: Have its team delete data, or raise its max_bytes in the token file.
      - alertname: VecreduceTokenFileDamaged
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: vecreduce, instance: sick}
            exp_annotations:
              summary: The token file cannot be used, so the earlier tokens still work.
              description: The server's log names the line.

  - name: resident memory against its own limit
    interval: 1m
    input_series:
      - {series: 'vecreduce_resident_bytes{job="vecreduce",instance="sick"}', values: 95x20}
      - {series: 'vecreduce_resident_bytes{job="vecreduce",instance="well"}', values: 85x20}
      - series: vecreduce_limit_bytes{job="vecreduce",instance="sick",flag="max_resident_bytes"}
        values: 100x20
      - series: vecreduce_limit_bytes{job="vecreduce",instance="well",flag="max_resident_bytes"}
        values: 100x20
      - series: vecreduce_limit_bytes{job="vecreduce",instance="well",flag="max_queue_bytes"}
        values: 10x20
    alert_rule_test:
      - alertname: VecreduceResidentMemoryFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: vecreduce, instance: sick}
            exp_annotations:
              summary: Resident tensors take 95% of their limit.
              description: Delete tensors, give them a ttl, or raise --max_resident_bytes.

  - name: a lost database, but not its restart, and not as lag too
    interval: 15s
    input_series:
      - {series: 'vecreduce_database_up{job="vecreduce",instance="sick"}', values: 1x20 0x20}
      - {series: 'vecreduce_database_up{job="vecreduce",instance="well"}', values: 1x30 0x1 1x10}
      - series: vecreduce_database_lag_seconds{job="vecreduce",instance="sick"}
        values: 0x20 15+15x20
    alert_rule_test:
      - alertname: VecreduceDatabaseLost
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, job: vecreduce, instance: sick}
            exp_annotations:
              summary: A server cannot use its database, and refuses calls on stored data.
              description: Its log gives the cause.
      - {alertname: VecreduceLagging, eval_time: 9m}

  - name: lag, but not after one bulk write
    interval: 1m
    input_series:
      - {series: 'vecreduce_database_up{job="vecreduce",instance="sick"}', values: 1x10}
      - {series: 'vecreduce_database_up{job="vecreduce",instance="well"}', values: 1x10}
      - {series: 'vecreduce_database_lag_seconds{job="vecreduce",instance="sick"}', values: 30x10}
      - {series: 'vecreduce_database_lag_seconds{job="vecreduce",instance="well"}', values: 0x4 30}
    alert_rule_test:
      - alertname: VecreduceLagging
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: vecreduce, instance: sick}
            exp_annotations:
              summary: A server is 30 seconds behind its database, and its calls wait.
              description: It is loading anew, or writes come faster than it can read them.

  - name: absent data, but not while it is loaded again
    interval: 1m
    input_series:
      - {series: 'vecreduce_database_absent{job="vecreduce",instance="sick"}', values: 2x10}
      - {series: 'vecreduce_database_absent{job="vecreduce",instance="well"}', values: 0x4 9x2}
    alert_rule_test:
      - alertname: VecreduceDataAbsent
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: vecreduce, instance: sick}
            exp_annotations:
              summary: A server lacks 2 of its database's tensors and tables.
              description: Its log names them. Delete data, or raise --max_resident_bytes.

  - name: an unreachable shard, but not one that restarted
    interval: 15s
    input_series:
      - series: vecreduce_peer_failures_total{job="vecreduce",instance="a",shard="1"}
        values: 0+5x20
      - series: vecreduce_peer_failures_total{job="vecreduce",instance="a",shard="2"}
        values: 0x15 90x5
    alert_rule_test:
      - alertname: VecreduceShardUnreachable
        eval_time: 270s
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, shard: "1"}
            exp_annotations:
              summary: A server cannot ask shard 1, so its calls on tables fail.
              description: The calls' errors give the cause.
