# Nothing reaches the fleet's pods but what is listed here. Outgoing traffic is not limited.
# Another namespace is let in by a label: fleet/client for Redis, fleet/web for the server and the pages,
# and fleet/metrics for scraping.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: fleet-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: fleet}
        - namespaceSelector:
            matchLabels: {fleet/client: "true"}
      ports: [{port: 6379}, {port: 26379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: fleet-worker}
  ingress:
    - from: # Ranks meet on any port.
        - podSelector:
            matchLabels: {app.kubernetes.io/name: fleet-worker}
    - from:
        - namespaceSelector:
            matchLabels: {fleet/metrics: "true"}
      ports: [{port: 9401}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: fleet-coordinator}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {fleet/metrics: "true"}
      ports: [{port: 9400}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: web
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [fleet-server, fleet-ui, fleet-flower]}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {fleet/web: "true"}
      ports: [{port: 8270}, {port: 8265}, {port: 5555}]
