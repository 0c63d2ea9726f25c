{{/*
What an upgrade keeps of the StatefulSets that are running. `lookup` finds nothing under
`helm template`, which therefore renders what a first install would.
*/}}

{{/*
Not empty if each pod has a volume. A StatefulSet can neither gain nor lose its claims, so a release
that moves to a database keeps them. Shards have none.
*/}}
{{- define "vecreduce.hasVolumes" -}}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "vecreduce.name" .) }}
{{- $wanted := toString .Values.persistence.enabled }}
{{- $has := or (eq $wanted "true") (and (eq $wanted "auto") (not (include "vecreduce.database" .))) }}
{{- if gt (.Values.shards | default 1 | int) 1 }}
  {{- $has = false }}
{{- else if $live }}
  {{- $has = not (empty $live.spec.volumeClaimTemplates) }}
  {{- if not (has $wanted (list "auto" (toString $has))) }}
    {{- $step := printf "kubectl delete statefulset %s --namespace %s" $live.metadata.name .Release.Namespace }}
    {{- fail (printf "persistence.enabled is %s, but a StatefulSet's volumes cannot change. Run `%s`, which stops the pods and deletes no volume, and upgrade again" $wanted $step) }}
  {{- end }}
{{- end }}
{{- if $has }}true{{ end }}
{{- end }}

{{/*
The number of pods, given the chart and a StatefulSet's name. It is always written, since Kubernetes
takes a missing one as 1. Only the autoscaler, or a new value of `replicas` without it, lowers the
number that is running.
*/}}
{{- define "vecreduce.pods" -}}
{{- $chart := first . }}
{{- $live := lookup "apps/v1" "StatefulSet" $chart.Release.Namespace (last .) }}
{{- $running := dig "spec" "replicas" 0 $live | int }}
{{- $pods := int $chart.Values.replicas }}
{{- if $chart.Values.autoscaling.enabled }}
  {{- $pods = $running | default $pods }}
{{- else if gt $running $pods }}
  {{- $before := dig "metadata" "annotations" "vecreduce/replicas" "" $live }}
  {{- if not $before }}
    {{- $autoscaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" $chart.Release.Namespace $live.metadata.name }}
    {{- $before = dig "spec" "minReplicas" $running $autoscaler }}
  {{- end }}
  {{- if eq (int $before) $pods }}{{ $pods = $running }}{{ end }}
{{- end }}
{{- $pods }}
{{- end }}
