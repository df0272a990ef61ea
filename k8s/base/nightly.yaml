# Carries the result of the kqn-score job on, so run that once first: without it, the first night
# knows only the recent answers.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kqn-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:  # bad input does not get better by trying again
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2]}
      template:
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
            - name: score
              image: kqn-dist:cpu
              command:
                - kqn-dist
                - score
                - $(KQN_RECENT)
                - --model=models:/kqn@champion
                - --from=$(KQN_RESULTS)/scores
                - --out=$(KQN_RESULTS)/scores
                - --overwrite
                - --address=http://kqn-head-svc:8265
              envFrom:
                - configMapRef: {name: kqn-settings}
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: kqn-ray, key: auth_token}}
              resources:
                requests: {cpu: 250m, memory: 512Mi}
                limits: {cpu: "1", memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
