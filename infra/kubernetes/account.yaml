# For the pods that use storage. It has no rights in the cluster. To reach the bucket by a role, name the role here.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet
  # annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::ACCOUNT:role/ROLE"}
automountServiceAccountToken: false
