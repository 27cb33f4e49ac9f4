apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-flower}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-flower, app.kubernetes.io/part-of: fleet}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flower
          image: fleet
          # On every address of the pod's family, IPv4 or IPv6, since `kubectl port-forward` comes in on loopback.
          command:
            - sh
            - -c
            - 'case $POD_IP in *:*) host=:: ;; *) host=0.0.0.0 ;; esac; exec fleet flower --host $host --port 5555'
          ports: [{name: http, containerPort: 5555}]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: flower-url}
            - name: FLEET_FLOWER_AUTH
              valueFrom:
                secretKeyRef: {name: fleet, key: flower-auth}
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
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
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: {app.kubernetes.io/name: fleet-flower}
  ports: [{name: http, port: 5555, targetPort: http}]
