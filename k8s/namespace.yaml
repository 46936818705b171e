apiVersion: v1
kind: Namespace
metadata:
  name: anabranch
  labels:
    pod-security.kubernetes.io/enforce: restricted
