# kubectl apply -k deploy/kubernetes. The secrets are made first, and the jobs afterwards: see docs/reference/serving/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - network-policies.yaml
  - postgres.yaml
  - desk.yaml
