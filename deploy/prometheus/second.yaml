# The target that deploy/compose/second.yaml adds.
- targets: ["vecreduce-2:9464"]
