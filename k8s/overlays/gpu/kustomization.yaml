apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - gpu-workers
  - ../../base/job-clusters
images:
  - name: kqn-dist
    newName: kqn-dist  # where you pushed the image
    newTag: cuda
