# Hands these files to infra/kubernetes, as a ConfigMap.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: redis-files
    files: [acl.sh, member.sh, redis.conf, sentinel.conf]
