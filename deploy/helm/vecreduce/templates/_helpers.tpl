{{/* Short enough for the suffixes that Kubernetes and this chart add. */}}
{{- define "vecreduce.name" -}}
{{- $name := contains "vecreduce" .Release.Name | ternary .Release.Name (print .Release.Name "-vecreduce") -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "vecreduce.labels" -}}
app.kubernetes.io/name: vecreduce
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vecreduce.serverLabels" -}}
{{ include "vecreduce.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "vecreduce.proxyLabels" -}}
{{ include "vecreduce.labels" . }}
app.kubernetes.io/component: proxy
{{- end }}

{{/* The Secret's name. `--reuse-values` gives an older release no `database`, and no `shards`. */}}
{{- define "vecreduce.database" -}}
{{ (.Values.database).secretName | default "" }}
{{- end }}

{{/*
The servers' StatefulSets, one for each shard, as a JSON list. Each has its `name`, the `labels` of
its pods, their number now (`pods`) and at `most`, and if there are several its `shard`, as I/N.
A shard's name has the count too, so that pods which disagree about it never call each other.
*/}}
{{- define "vecreduce.sets" -}}
{{- $shards := .Values.shards | default 1 | int }}
{{- if and (gt $shards 1) (not (include "vecreduce.database" .)) }}
  {{- fail "shards needs database.secretName" }}
{{- end }}
{{- $sets := list }}
{{- range $index := until $shards }}
  {{- $set := dict "name" (include "vecreduce.name" $) "labels" (include "vecreduce.serverLabels" $) }}
  {{- if gt $shards 1 }}
    {{- $share := printf "%dof%d" $index $shards }}
    {{- $_ := set $set "shard" (printf "%d/%d" $index $shards) }}
    {{- $_ := set $set "name" (print ($set.name | trunc 43 | trimSuffix "-") "-" $share) }}
    {{- $_ := set $set "labels" (printf "%s\nvecreduce/shard: %s" $set.labels $share) }}
  {{- end }}
  {{- $pods := include "vecreduce.pods" (list $ $set.name) | int }}
  {{- $most := $.Values.autoscaling.enabled | ternary $.Values.autoscaling.maxReplicas $pods }}
  {{- $sets = append $sets (merge $set (dict "pods" $pods "most" $most)) }}
{{- end }}
{{- toJson $sets }}
{{- end }}

{{/* What the pods of the server and of the proxy have in common. */}}
{{- define "vecreduce.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "vecreduce.stopSeconds" -}}
{{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 5 }}
{{- end }}

{{- define "vecreduce.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* The addresses for files/haproxy-policy.cfg. */}}
{{- define "vecreduce.proxyConfig" -}}
{{- $name := include "vecreduce.name" . }}
{{- $sets := include "vecreduce.sets" . | fromJsonArray }}
{{- $accept := "proto h2" }}
{{- $connect := "proto h2" }}
{{- if .Values.tls.secretName }}
  {{- $accept = "ssl crt /etc/tls/server.pem alpn h2" }}
  {{- $connect = printf "ssl alpn h2 verify required ca-file /etc/tls/ca.crt verifyhost %s.%s.svc" $name .Release.Namespace }}
{{- end }}
{{- if .Values.tls.requireClientCert }}
  {{- $accept = print $accept " verify required ca-file /etc/tls/ca.crt" }}
  {{- $connect = print $connect " crt /etc/tls/server.pem" }}
{{- end -}}
frontend clients from grpc
  bind 0.0.0.0:50051 {{ $accept }}
  use_backend owner if { req.hdr(x-vecreduce-route) -m found }
  default_backend any

backend any from spread
{{- range $shard, $set := $sets }}
{{- range until (int $set.most) }}
  server replica-{{ add (mul . (len $sets)) $shard }} {{ $set.name }}-{{ . }}:50051 {{ $connect }} port 50052
{{- end }}
{{- end }}

{{/* Only pods that the autoscaler never removes own keys. */ -}}
backend owner from routed
{{- range $shard, $set := $sets }}
{{- range until (int $.Values.replicas) }}
  {{- $number := add (mul . (len $sets)) $shard }}
  server replica-{{ $number }} {{ $set.name }}-{{ . }}:50051 {{ $connect }} id {{ add1 $number }}
{{- end }}
{{- end }}
{{- end }}
