# One leads and one stands by. Both are ready.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # There may be no third node for an extra pod.
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-coordinator, app.kubernetes.io/part-of: fleet}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: fleet-coordinator}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: fleet
          command: [fleet, coordinator, --http, "0.0.0.0:9400"]
          ports: [{name: http, containerPort: 9400}]
          envFrom:
            - configMapRef: {name: fleet-settings}
            - secretRef: {name: fleet-storage}
          env:
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: coordinator-url}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ca, mountPath: /etc/fleet/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: ca
          secret:
            secretName: redis-tls
            items: [{key: ca.crt, path: ca.crt}]
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-coordinator}
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  clusterIP: None # Lists every pod, ready or not, for Prometheus.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fleet-coordinator}
  ports: [{name: http, port: 9400, targetPort: http}]
