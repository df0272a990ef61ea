apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports: [{name: http, port: 5000}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: mlflow-auth
data:
  # Accounts live in PostgreSQL too. Its password comes from PGPASSWORD, so no URI holds it.
  auth.ini: |
    [mlflow]
    default_permission = READ
    database_uri = postgresql+psycopg2://mlflow@postgres:5432/mlflow
    admin_username = admin
    auth_cache_ttl_seconds = 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # or Kubernetes sets MLFLOW_PORT to a URL, which MLflow reads
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: kqn-dist:cpu
          command:
            - mlflow
            - server
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
            - --artifacts-destination=$(KQN_ARTIFACTS)
          envFrom:
            - secretRef: {name: kqn-s3}
          env:
            - name: KQN_ARTIFACTS
              valueFrom: {configMapKeyRef: {name: kqn-settings, key: KQN_ARTIFACTS}}
            - name: AWS_EC2_METADATA_DISABLED
              valueFrom: {configMapKeyRef: {name: kqn-settings, key: AWS_EC2_METADATA_DISABLED}}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: kqn-postgres, key: password}}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: kqn-mlflow, key: password}}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom: {secretKeyRef: {name: kqn-mlflow, key: session_key}}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow.kqn-dist.svc.cluster.local:5000,localhost:*,127.0.0.1:*"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - {name: MLFLOW_MODEL_CATALOG_URI, value: ""}
          ports: [{containerPort: 5000}]
          startupProbe:
            httpGet: {path: /health, port: 5000}
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: auth, mountPath: /etc/mlflow, readOnly: true}
      volumes:
        - name: auth
          configMap: {name: mlflow-auth}
