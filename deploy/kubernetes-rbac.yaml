# The least that the side which launches jobs needs. Apply it in the jobs' namespace:
#   kubectl apply --namespace NAMESPACE --filename deploy/kubernetes-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prefect-trainer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: prefect-trainer
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, deletecollection] # patch: to ask a pod to stop
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/exec] # for `exec` and `stack`, and to fetch files from a pod or a claim
    verbs: [create, get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims] # only for `doctor`
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get, list, patch, delete, deletecollection] # delete: OpenShift asks it of who sets an owner
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies] # each goes with its job's Service
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: prefect-trainer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: prefect-trainer}
subjects:
  - {kind: ServiceAccount, name: prefect-trainer}
