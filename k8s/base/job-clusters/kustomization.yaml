# Gives each RayJob a copy of the RayCluster's spec.
# An overlay that changes the RayCluster lists this component again, after its change.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: RayCluster, name: kqn, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
