# One worker on each GPU node. For nodes with another number of GPUs, make a copy with its own selectors.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: worker
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-worker, app.kubernetes.io/part-of: fleet}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      terminationGracePeriodSeconds: 60 # FLEET_DRAIN_S (20), and 40 s to stop what is left and finish its uploads.
      shareProcessNamespace: true # So that the pod's first process reaps the orphans that ranks leave.
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fleet
          command: [fleet, worker, --name, $(NODE_NAME), --run-as, fleet-job, --http, "0.0.0.0:9401"]
          ports: [{name: http, containerPort: 9401}]
          envFrom:
            - configMapRef: {name: fleet-settings}
            - secretRef: {name: fleet-storage}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: FLEET_NODE_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Whole URLs: jobs would inherit a variable that held only the password.
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: worker-url}
            - name: FLEET_DRIVER_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: driver-url}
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
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 8} # All that the node has.
          # Root, only so that jobs can run as a user who cannot read the worker's credentials.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
          volumeMounts:
            - {name: ca, mountPath: /etc/fleet/tls, readOnly: true}
            - {name: home, mountPath: /var/lib/fleet}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: ca
          secret:
            secretName: redis-tls
            items: [{key: ca.crt, path: ca.crt}]
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # DataLoader workers and NCCL outgrow the default 64 MB at once.
---
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None # Lists every pod, ready or not, for Prometheus.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fleet-worker}
  ports: [{name: http, port: 9401, targetPort: http}]
