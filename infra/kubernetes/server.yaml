# It speaks plain HTTP, so reach it through an ingress with TLS, in a namespace with the label fleet/web.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-server, app.kubernetes.io/part-of: fleet}
    spec:
      serviceAccountName: fleet
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: fleet
          # On every address of the pod's family, IPv4 or IPv6, since `kubectl port-forward` comes in on loopback.
          command:
            - sh
            - -c
            - 'case $POD_IP in *:*) host=:: ;; *) host=0.0.0.0 ;; esac; exec fleet server --host $host --behind-proxy'
          ports: [{name: http, containerPort: 8270}]
          envFrom:
            - configMapRef: {name: fleet-settings}
            - secretRef: {name: fleet-storage, optional: true} # Not needed with a role.
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: server-url}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi, ephemeral-storage: 4Gi} # Uploads wait in /tmp.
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
  name: server
spec:
  selector: {app.kubernetes.io/name: fleet-server}
  ports: [{name: http, port: 8270, targetPort: http}]
