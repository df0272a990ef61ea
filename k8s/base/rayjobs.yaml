# Each job waits until it is started, and then gets a cluster of its own (see job-clusters/):
#   kubectl -n kqn-dist patch rayjob kqn-tune --type merge -p '{"spec": {"suspend": false}}'
# A retry gets a new cluster, and carries on from what the last try left in the bucket.
apiVersion: v1
kind: List
items:
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: kqn-tune
    spec:
      entrypoint: kqn-dist tune $KQN_LOG --name $KQN_SEARCH --resume --address auto $KQN_TUNE_OPTIONS
      <<: &job
        suspend: true
        shutdownAfterJobFinishes: true
        backoffLimit: 3
        submitterPodTemplate:
          metadata:
            labels: {kqn-dist/submits-jobs: "true"}
          spec:
            restartPolicy: Never
            automountServiceAccountToken: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: submitter
                image: kqn-dist:cpu
                envFrom:  # its shell expands the entrypoint's variables
                  - configMapRef: {name: kqn-settings}
                env:
                  - {name: RAY_AUTH_MODE, value: token}
                  - name: RAY_AUTH_TOKEN
                    valueFrom: {secretKeyRef: {name: kqn-ray, key: auth_token}}
                resources:
                  requests: {cpu: 250m, memory: 256Mi}
                  limits: {cpu: "1", memory: 1Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: kqn-score
    spec:
      entrypoint: kqn-dist score $KQN_LOG --model models:/kqn@champion --out $KQN_RESULTS/scores --overwrite --address auto
      <<: *job
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: kqn-report
    spec:
      entrypoint: kqn-dist report --model models:/kqn@champion --out $KQN_RESULTS/report --overwrite --address auto
      <<: *job
