apiVersion: v2
name: vecreduce
description: Vector reductions and exact search over gRPC, with one pod for each GPU
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"  # for gRPC probes
