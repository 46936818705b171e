apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: example
spec:
  entrypoint: python /app/examples/cluster_job.py
  clusterSelector:
    ray.io/cluster: anabranch
  # This pod only submits the job and relays its output; the operator gives it the token.
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/component: ray
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # On a first install, Ray can be ready before the database is.
        - name: wait-for-postgres
          image: postgres:17-bookworm
          command: [sh, -c, 'until pg_isready --dbname="$ANABRANCH_LOG"; do sleep 2; done']
          envFrom:
            - configMapRef: {name: ray-environment}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: submitter
          image: anabranch
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
