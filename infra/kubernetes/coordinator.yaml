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
      serviceAccountName: fleet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 604800 # As long as a worker's.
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
          command: [fleet, coordinator, --http, "[$(POD_IP)]:9400"] # IPv4 or IPv6.
          # Kubernetes stops pods in no order, and a worker needs a coordinator until its jobs have saved.
          lifecycle:
            preStop:
              exec:
                command: [python, /opt/fleet/wait_for_workers.py]
          ports: [{name: http, containerPort: 9400}]
          envFrom:
            - configMapRef: {name: fleet-settings}
            - secretRef: {name: fleet-storage, optional: true} # Not needed with a role.
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: coordinator-url}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
            terminationGracePeriodSeconds: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 30 # A process that is stuck would never exit by itself.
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
