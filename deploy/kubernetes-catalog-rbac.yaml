# Only for the catalog source kubernetes://. Put the account's namespace in the last line.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: prefect-trainer-catalog
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes, clustertrainingruntimes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: prefect-trainer-catalog
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: prefect-trainer-catalog}
subjects:
  - {kind: ServiceAccount, name: prefect-trainer, namespace: default}
