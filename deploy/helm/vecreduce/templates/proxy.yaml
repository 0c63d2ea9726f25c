{{- if .Values.proxy.enabled }}
{{- $name := include "vecreduce.name" . }}
{{- $policy := .Files.Get "files/haproxy-policy.cfg" }}
{{- $replicas := include "vecreduce.proxyConfig" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "vecreduce.proxyLabels" . | nindent 4 }}
data:
  policy.cfg: | {{- $policy | trim | nindent 4 }}
  replicas.cfg: | {{- $replicas | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "vecreduce.proxyLabels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.proxy.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "vecreduce.proxyLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vecreduce.proxyLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ print $policy $replicas | sha256sum | quote }}
    spec:
      {{- include "vecreduce.podSettings" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "vecreduce.stopSeconds" . }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "vecreduce.proxyLabels" . | nindent 14 }}
      containers:
        - name: haproxy
          image: {{ quote .Values.proxy.image }}
          args: [-f, /etc/proxy/policy.cfg, -f, /etc/proxy/replicas.cfg]
          ports:
            - {name: grpc, containerPort: 50051}
          readinessProbe:
            tcpSocket: {port: grpc}
          # The image's stop signal lets calls finish. First, wait to be taken out of the Service.
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ int .Values.shutdown.delaySeconds }}"]}
          resources: {{- toYaml .Values.proxy.resources | nindent 12 }}
          securityContext: {{- include "vecreduce.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/proxy, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-proxy}}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
            items:  # HAProxy looks for a certificate's key beside it
              - {key: tls.crt, path: server.pem}
              - {key: tls.key, path: server.pem.key}
              - {key: ca.crt, path: ca.crt}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "vecreduce.proxyLabels" . | nindent 4 }}
  annotations: {{- toYaml .Values.proxy.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.proxy.service.type }}
  selector: {{- include "vecreduce.proxyLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "vecreduce.proxyLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "vecreduce.proxyLabels" . | nindent 6 }}
{{- range $set := include "vecreduce.sets" . | fromJsonArray }}
{{- range until (int $set.most) }}
---
# An address that outlives the pod, so that the proxy's ring does not change when the pod does.
apiVersion: v1
kind: Service
metadata:
  name: {{ $set.name }}-{{ . }}
  labels: {{- include "vecreduce.proxyLabels" $ | nindent 4 }}
spec:
  selector:
    statefulset.kubernetes.io/pod-name: {{ $set.name }}-{{ . }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: health, port: 50052, appProtocol: grpc}
{{- end }}
{{- end }}
{{- end }}
