apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - coordinator.yaml
  - workers.yaml
# Point this at the image that you built from deploy/Dockerfile and pushed.
images:
  - name: coli
    newName: coli
    newTag: local
# The file holds COLI_API_KEY and COLI_CLUSTER_TOKEN, and is not in the repository.
secretGenerator:
  - name: coli
    envs: [.env]
