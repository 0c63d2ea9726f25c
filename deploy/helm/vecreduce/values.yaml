image:
  repository: vecreduce  # where you pushed the image
  tag: ""                # the chart's appVersion, with -cpu on the CPU backend
  pullPolicy: IfNotPresent
  pullSecrets: []        # names of Secrets

# cuda gives each pod one GPU, and fails without it. cpu asks for none.
backend: cuda
# Of each shard. With autoscaling, this is the least number.
replicas: 1
# Each shard holds a share of every table. More than one needs a database.
shards: 1
# PostgreSQL, in which all pods keep their tables and durable tensors.
database:
  secretName: ""  # holds the URL, and the key `password` unless the URL has that
  urlKey: url
# More of the server's flags, such as --max_resident_bytes=60GiB.
extraArgs: []
# The server's environment, as in a Pod: [{name: CUDA_MODULE_LOADING, value: LAZY}]
env: []

# The server sizes its queue, and on the CPU its resident tensors, from the memory limit.
resources:
  requests: {cpu: 4, memory: 16Gi}
  limits: {memory: 16Gi}
gpuResource: nvidia.com/gpu
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
topologySpreadConstraints: []
podAnnotations: {}

tls:
  secretName: ""            # holds tls.crt and tls.key; also ca.crt for the proxy, shards or the next value
  requireClientCert: false
tokens:
  secretName: ""            # holds the token file, under the key `tokens`

# A volume for each pod, on which uploads outlive it. None of these can change once installed.
persistence:
  enabled: auto         # true without a database, but a running release stays as it is
  size: 100Gi
  storageClassName: ""  # the cluster's default
# Any volume source, mounted read-only in every pod as --preload_dir. Nodes can share a disk only
# if the source says readOnly too: {persistentVolumeClaim: {claimName: corpora, readOnly: true}}
preloadVolume: {}

startupSeconds: 600  # how long loading tensors and tables may take
shutdown:
  delaySeconds: 5    # calls are still taken, while balancers notice
  graceSeconds: 25   # then accepted calls may finish
maxUnavailable: 1    # pods of a shard that a node drain may take at once

# HAProxy in front of the pods: it spreads calls, and hashes x-vecreduce-route.
proxy:
  enabled: false
  image: haproxy:3.2
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 1, memory: 512Mi}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

# Needs serviceMonitor, and prometheus-adapter with deploy/prometheus/adapter-values.yaml.
autoscaling:
  enabled: false
  maxReplicas: 8
  queueMilliseconds: 5  # the mean wait for a batch to aim for
