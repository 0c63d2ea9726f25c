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

{{- define "vecreduce.mostReplicas" -}}
{{ .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas (include "vecreduce.pods" .) | int }}
{{- end }}

{{/* What the pods of the server and of the proxy have in common. */}}
{{- define "vecreduce.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 5 }}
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

{{- define "vecreduce.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* The addresses for files/haproxy-policy.cfg. */}}
{{- define "vecreduce.proxyConfig" -}}
{{- $name := include "vecreduce.name" . }}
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
{{- range until (include "vecreduce.mostReplicas" . | int) }}
  server replica-{{ . }} {{ $name }}-{{ . }}:50051 {{ $connect }} port 50052
{{- end }}

{{/* Only pods that the autoscaler never removes own keys. */ -}}
backend owner from routed
{{- range until (int .Values.replicas) }}
  server replica-{{ . }} {{ $name }}-{{ . }}:50051 {{ $connect }} id {{ add1 . }}
{{- end }}
{{- end }}
