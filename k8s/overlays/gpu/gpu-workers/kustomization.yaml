# A second worker group, like the first but with a GPU. Trials go there; scoring does only with --gpus-per-worker.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: copy, from: /spec/workerGroupSpecs/0, path: /spec/workerGroupSpecs/-}
      - {op: replace, path: /spec/workerGroupSpecs/1/groupName, value: gpu}
      - {op: replace, path: /spec/workerGroupSpecs/1/maxReplicas, value: 4}
      - {op: add, path: /spec/workerGroupSpecs/1/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}
      - op: add
        path: /spec/workerGroupSpecs/1/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  # Asked for outright, so that a search fails where it would otherwise fall back on CPUs.
  - target: {kind: ConfigMap, name: kqn-settings}
    patch: |
      - {op: replace, path: /data/KQN_TUNE_OPTIONS, value: --workers 1 --gpus-per-worker 1}
