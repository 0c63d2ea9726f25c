apiVersion: 1
providers:
  - name: vecreduce
    type: file
    options:
      path: /etc/grafana/dashboards
