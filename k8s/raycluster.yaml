apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-environment
data:
  # The password is not in the URL: the PostgreSQL client takes it from PGPASSWORD.
  ANABRANCH_LOG: postgresql://anabranch@postgres:5432/anabranch
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  OTEL_METRICS_EXPORTER: none # Jaeger takes only traces.
  RAY_USAGE_STATS_ENABLED: "0"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: anabranch
spec:
  rayVersion: 2.61.0
  # The operator makes a token, and keeps it in a Secret with the cluster's name.
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # Branches run on the workers.
    template:
      metadata:
        labels:
          app.kubernetes.io/component: ray
      spec:
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: anabranch
            envFrom:
              - configMapRef: {name: ray-environment}
            env:
              - name: PGPASSWORD
                valueFrom:
                  secretKeyRef: {name: postgres, key: password}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {}
      template:
        metadata:
          labels:
            app.kubernetes.io/component: ray
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-worker
              image: anabranch
              envFrom:
                - configMapRef: {name: ray-environment}
              env:
                - name: PGPASSWORD
                  valueFrom:
                    secretKeyRef: {name: postgres, key: password}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
