{{- $name := include "vecreduce.name" . }}
{{- $cuda := eq .Values.backend "cuda" }}
{{- $hasVolumes := include "vecreduce.hasVolumes" . }}
{{- $database := include "vecreduce.database" . }}
{{- $sets := include "vecreduce.sets" . | fromJsonArray }}
{{- $peers := list }}
{{- range $sets }}{{ $peers = append $peers (print .name ":50051") }}{{ end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if $cuda }}
  {{- $_ := merge $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
{{- if and .Values.tls.requireClientCert (not .Values.tls.secretName) }}
  {{- fail "tls.requireClientCert needs tls.secretName" }}
{{- end }}
{{- range $set := $sets }}
{{- with $ }}
{{- $handover := gt (int $set.most) 1 | ternary 30 0 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $set.name }}
  labels: {{- $set.labels | nindent 4 }}
  annotations:
    vecreduce/replicas: {{ int .Values.replicas | quote }}  # the next upgrade compares its own
spec:
  serviceName: {{ $name }}
  replicas: {{ int $set.pods }}
  # Pods start together, but an upgrade replaces them one at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  selector:
    matchLabels: {{- $set.labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $set.labels | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "vecreduce.podSettings" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $handover (include "vecreduce.stopSeconds" .) }}
      {{- range $key, $value := pick .Values "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- if $value }}
      {{ $key }}: {{- toYaml $value | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (ternary "" "-cpu" $cuda)) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --backend={{ .Values.backend }}
            - --health_listen=0.0.0.0:50052
            - --log_format=json
            - --shutdown_delay={{ int .Values.shutdown.delaySeconds }}s
            - --shutdown_grace={{ int .Values.shutdown.graceSeconds }}s
            {{- if .Values.tls.secretName }}
            - --tls_cert=/etc/tls/tls.crt
            - --tls_key=/etc/tls/tls.key
            {{- end }}
            {{- if .Values.tls.requireClientCert }}
            - --tls_client_ca=/etc/tls/ca.crt
            {{- end }}
            {{- if .Values.tokens.secretName }}
            - --token_file=/etc/tokens/tokens
            {{- end }}
            {{- if $set.shard }}
            - --shard={{ $set.shard }}
            - --peers={{ join "," $peers }}
            {{- if .Values.tls.secretName }}
            - --peer_ca=/etc/tls/ca.crt
            - --peer_name={{ $name }}.{{ .Release.Namespace }}.svc
            {{- end }}
            {{- end }}
            {{- if $database }}
            - --fromenv=database  # a URL may hold a password, so it stays off the command line
            {{- else if $hasVolumes }}
            - --data_dir=/var/lib/vecreduce
            {{- else }}
            - --in_memory
            {{- end }}
            {{- if .Values.preloadVolume }}
            - --preload_dir=/srv/preload
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or $database .Values.env }}
          env:
            {{- if $database }}
            - name: FLAGS_database
              valueFrom:
                secretKeyRef: {name: {{ quote $database }}, key: {{ .Values.database.urlKey | default "url" | quote }}}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote $database }}, key: password, optional: true}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The kubelet's gRPC probes cannot use TLS, so health has a plaintext port of its own.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if $handover }}
          # gRPC clients look a name up at most every 30 s. A pod serves for that long after it is
          # told to stop, so that they can find the pod that was replaced before it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $handover }}"]}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "vecreduce.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tokens.secretName }}
            - {name: tokens, mountPath: /etc/tokens, readOnly: true}
            {{- end }}
            {{- if $hasVolumes }}
            - {name: data, mountPath: /var/lib/vecreduce}
            {{- end }}
            {{- if .Values.preloadVolume }}
            - {name: preload, mountPath: /srv/preload, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.tokens.secretName }}
        - {name: tokens, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.preloadVolume }}
        - name: preload
          {{- toYaml . | nindent 10 }}
        {{- end }}
  {{- if $hasVolumes }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .Values.persistence.size }}}
        {{- with .Values.persistence.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $set.name }}
  labels: {{- $set.labels | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # a pod with a dead GPU must not block its node's drain
  selector:
    matchLabels: {{- $set.labels | nindent 6 }}
{{- if $set.shard }}
---
# Where the other shards call this one: any of its replicas that is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $set.name }}
  labels: {{- include "vecreduce.labels" . | nindent 4 }}
spec:
  selector: {{- $set.labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
{{- end }}
{{- end }}
{{- end }}
---
# Headless: the name resolves to every ready pod, for clients that balance by round robin.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "vecreduce.serverLabels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "vecreduce.serverLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: metrics, port: 9464}
