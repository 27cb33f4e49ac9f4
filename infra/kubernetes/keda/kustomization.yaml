# Runs as many workers as the queue needs, in place of one on each GPU node. The cluster's own autoscaler then adds a
# node for each pod that is pending, and removes those that are empty. It needs KEDA, and a Prometheus that scrapes the
# coordinators.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaledobject.yaml
patches:
  - target: {kind: DaemonSet, name: worker}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: Deployment}
      - {op: remove, path: /spec/updateStrategy}
      - {op: add, path: /spec/strategy, value: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}}
      - {op: add, path: /spec/template/metadata/annotations, value: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false", karpenter.sh/do-not-disrupt: "true"}}
