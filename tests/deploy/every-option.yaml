# Chart values that turn everything on.
image: {repository: example.test/vecreduce, tag: "1", pullSecrets: [pull]}
replicas: 3
extraArgs: [--max_k=100]
env:
  - {name: CUDA_MODULE_LOADING, value: LAZY}
  - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
runtimeClassName: nvidia
priorityClassName: serving
nodeSelector: {pool: gpu}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {}}
topologySpreadConstraints:
  - {topologyKey: zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {}}
podAnnotations: {team: search}
tls: {secretName: tls, requireClientCert: true}
tokens: {secretName: tokens}
persistence: {enabled: true, storageClassName: fast}
preloadVolume: {persistentVolumeClaim: {claimName: corpora, readOnly: true}}
maxUnavailable: 25%
proxy: {enabled: true, service: {type: LoadBalancer, annotations: {team: search}}}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
alerts: {enabled: true, labels: {release: monitoring}}
autoscaling: {enabled: true, maxReplicas: 4}
