{{/*
What an upgrade keeps of the StatefulSet that is running. `lookup` finds nothing under
`helm template`, which therefore renders what a first install would.
*/}}
{{- define "vecreduce.live" -}}
{{ lookup "apps/v1" "StatefulSet" .Release.Namespace (include "vecreduce.name" .) | toJson }}
{{- end }}

{{/* Not empty if each pod has a volume. A StatefulSet can neither gain nor lose its claims. */}}
{{- define "vecreduce.hasVolumes" -}}
{{- $live := include "vecreduce.live" . | fromJson }}
{{- $wanted := toString .Values.persistence.enabled }}
{{- $has := ne $wanted "false" }}
{{- if $live }}
  {{- $has = not (empty $live.spec.volumeClaimTemplates) }}
  {{- if not (has $wanted (list "auto" (toString $has))) }}
    {{- $step := printf "kubectl delete statefulset %s --namespace %s" $live.metadata.name .Release.Namespace }}
    {{- fail (printf "persistence.enabled is %s, but a StatefulSet's volumes cannot change. Run `%s`, which stops the pods and deletes no volume, and upgrade again" $wanted $step) }}
  {{- end }}
{{- end }}
{{- if $has }}true{{ end }}
{{- end }}

{{/*
The number of pods. It is always written, since Kubernetes takes a missing one as 1. Only the
autoscaler, or a new value of `replicas` without it, lowers the number that is running.
*/}}
{{- define "vecreduce.pods" -}}
{{- $live := include "vecreduce.live" . | fromJson }}
{{- $running := dig "spec" "replicas" 0 $live | int }}
{{- $pods := int .Values.replicas }}
{{- if .Values.autoscaling.enabled }}
  {{- $pods = $running | default $pods }}
{{- else if gt $running $pods }}
  {{- $before := dig "metadata" "annotations" "vecreduce/replicas" "" $live }}
  {{- if not $before }}
    {{- $autoscaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" .Release.Namespace $live.metadata.name }}
    {{- $before = dig "spec" "minReplicas" $running $autoscaler }}
  {{- end }}
  {{- if eq (int $before) $pods }}{{ $pods = $running }}{{ end }}
{{- end }}
{{- $pods }}
{{- end }}
