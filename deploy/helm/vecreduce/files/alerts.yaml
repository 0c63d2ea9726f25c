# Every selector names the job in the same words, which the chart narrows to its own release.
groups:
  - name: vecreduce
    rules:
      - alert: VecreduceDown
        expr: up{job="vecreduce"} == 0 or absent(up{job="vecreduce"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A server cannot be scraped, or there is none.
          description: Its last log line says why it did not start.

      - alert: VecreduceRestarting
        expr: changes(process_start_time_seconds{job="vecreduce"}[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: The server restarted {{ $value }} times in 30 minutes.
          description: Exit status 3 is a lost GPU, and 137 is usually the container's memory limit.

      # Callers' own mistakes do not count. Nor does Unavailable, which VecreduceShedding covers.
      - alert: VecreduceErrors
        expr: |
          sum by (instance) (rate({job="vecreduce",
            __name__=~"grpc_server_handled_total|vecreduce_stream_calls_total",
            grpc_code=~"Unknown|Internal|DataLoss|DeadlineExceeded"}[5m]))
          / sum by (instance) (rate({job="vecreduce",
            __name__=~"grpc_server_handled_total|vecreduce_stream_calls_total"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail or time out."
          description: The dashboard's Errors panel shows the codes.

      # Cluster takes seconds by its nature.
      - alert: VecreduceSlowCalls
        expr: |
          histogram_quantile(0.99, sum by (instance, grpc_method, le) (
            rate(grpc_server_handling_seconds_bucket{job="vecreduce",
              grpc_type="unary", grpc_method!="Cluster"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of {{ $labels.grpc_method }} is over a second.
          description: The dashboard's stage panels show where the time goes.

      - alert: VecreduceQueueing
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(vecreduce_stage_seconds_bucket{job="vecreduce", stage="queue"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of the wait for a batch is over 100 ms.
          description: The device is saturated. Add replicas.

      - alert: VecreduceShedding
        expr: |
          sum by (instance) (rate(vecreduce_rejected_total{job="vecreduce", reason="queue_full"}[2m]))
          > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The queue is full, and {{ $value | humanize }} calls a second are refused.
          description: Add replicas. If the load comes in bursts, raise --max_queue_bytes.

      - alert: VecreduceResidentMemoryFull
        expr: |
          vecreduce_resident_bytes{job="vecreduce"}
          / ignoring (flag) vecreduce_limit_bytes{job="vecreduce", flag="max_resident_bytes"} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Resident tensors take {{ $value | humanizePercentage }} of their limit.
          description: Delete tensors, give them a ttl, or raise --max_resident_bytes.

      - alert: VecreduceQuotaFull
        expr: |
          vecreduce_namespace_bytes{job="vecreduce"}
          / vecreduce_namespace_limit_bytes{job="vecreduce"} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The namespace {{ $labels.space }} takes {{ $value | humanizePercentage }} of its quota.
          description: Have its team delete data, or raise its max_bytes in the token file.

      - alert: VecreduceTokenFileDamaged
        expr: vecreduce_token_file_damaged{job="vecreduce"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The token file cannot be used, so the earlier tokens still work.
          description: The server's log names the line.

      - alert: VecreduceOutOfMemory
        expr: |
          sum by (instance) (
            increase(vecreduce_rejected_total{job="vecreduce", reason="out_of_memory"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls within the limits failed for lack of memory.
          description: Lower --max_queue_bytes or --max_resident_bytes, or stop sharing the GPU.

      - alert: VecreduceDatabaseLost
        expr: avg_over_time(vecreduce_database_up{job="vecreduce"}[2m]) < 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A server cannot use its database, and refuses calls on stored data.
          description: Its log gives the cause.

      - alert: VecreduceLagging
        expr: |
          vecreduce_database_lag_seconds{job="vecreduce"} > 10 and vecreduce_database_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A server is {{ $value }} seconds behind its database, and its calls wait.
          description: It is loading anew, or writes come faster than it can read them.

      - alert: VecreduceDataAbsent
        expr: vecreduce_database_absent{job="vecreduce"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A server lacks {{ $value }} of its database's tensors and tables.
          description: Its log names them. Delete data, or raise --max_resident_bytes.

      - alert: VecreduceShardUnreachable
        expr: |
          sum by (instance, shard) (rate(vecreduce_peer_failures_total{job="vecreduce"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server cannot ask shard {{ $labels.shard }}, so its calls on tables fail.
          description: The calls' errors give the cause.
