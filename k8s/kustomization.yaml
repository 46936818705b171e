# Needs the KubeRay operator, and a Secret named `postgres`: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - namespace.yaml
  - postgres.yaml
  - jaeger.yaml
  - raycluster.yaml
  - rayjob.yaml
  - networkpolicy.yaml
images:
  # Built from the Dockerfile. Set `newName` to where you pushed it.
  - name: anabranch
    newName: anabranch
    newTag: 0.1.0
