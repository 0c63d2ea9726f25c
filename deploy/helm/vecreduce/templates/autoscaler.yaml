{{- if .Values.autoscaling.enabled }}
{{- if not (and (ge (int .Values.replicas) 1) (le (int .Values.replicas) (int .Values.autoscaling.maxReplicas))) }}
  {{- fail (printf "replicas is %v; with autoscaling, choose from 1 to autoscaling.maxReplicas (%v)" .Values.replicas .Values.autoscaling.maxReplicas) }}
{{- end }}
{{- range $set := include "vecreduce.sets" . | fromJsonArray }}
{{- with $ }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $set.name }}
  labels: {{- include "vecreduce.serverLabels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $set.name }}}
  minReplicas: {{ int .Values.replicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: vecreduce_queue_seconds}
        target: {type: AverageValue, averageValue: {{ int .Values.autoscaling.queueMilliseconds }}m}
  # Waits grow far faster than load, so the usual proportional step would overshoot.
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
{{- end }}
{{- end }}
{{- end }}
