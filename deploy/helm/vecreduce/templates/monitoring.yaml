{{- $name := include "vecreduce.name" . }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- include "vecreduce.labels" . | fromYaml | merge (deepCopy .Values.serviceMonitor.labels) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "vecreduce.serverLabels" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
  {{- fail "alerts.enabled needs serviceMonitor.enabled, whose labels the rules select" }}
{{- end }}
{{- $job := `job="vecreduce"` }}
{{- $release := printf "%s, namespace=%q, service=%q" $job .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- include "vecreduce.labels" . | fromYaml | merge (deepCopy .Values.alerts.labels) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace $job $release | replace "by (instance" "by (namespace, pod, instance" | nindent 2 }}
{{- end }}
