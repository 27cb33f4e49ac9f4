# Three pods, each with a Redis server and a Sentinel, set up by the files in infra/redis.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  replicas: 3
  serviceName: redis
  podManagementPolicy: Parallel # No server starts until two Sentinels answer.
  minReadySeconds: 15 # For the Sentinels to see that one pod is back before an update takes the next.
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-redis, app.kubernetes.io/part-of: fleet}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 604800 # As long as a worker's.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: fleet-redis}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # There are no liveness probes: a restart would not help a server that is loading, or waiting for Sentinels.
      containers:
        - name: server
          image: redis:8
          command: [sh, /etc/fleet/redis/member.sh, server, "$(POD).$(DOMAIN):6379"]
          # Kubernetes stops pods in no order, and a worker needs Redis until its jobs have saved.
          lifecycle:
            preStop:
              exec:
                command: [sh, /etc/fleet/redis/member.sh, linger, "localhost:6379"]
          workingDir: /data
          ports: [{name: server, containerPort: 6379}]
          envFrom:
            - secretRef: {name: redis}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: DOMAIN, value: redis.$(NAMESPACE).svc}
            - {name: REDIS_FIRST, value: "redis-0.$(DOMAIN):6379"}
            - name: REDIS_SENTINELS
              value: redis-0.$(DOMAIN):26379 redis-1.$(DOMAIN):26379 redis-2.$(DOMAIN):26379
          readinessProbe:
            exec:
              command: [sh, -c, "sh /etc/fleet/redis/member.sh ready $POD.$DOMAIN:6379"]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/fleet/redis, readOnly: true}
            - {name: tls, mountPath: /etc/fleet/tls, readOnly: true}
            - {name: server, mountPath: /data}
        - name: sentinel
          image: redis:8
          command: [sh, /etc/fleet/redis/member.sh, sentinel, "$(POD).$(DOMAIN):26379"]
          lifecycle:
            preStop:
              exec:
                command: [sh, /etc/fleet/redis/member.sh, linger, "localhost:6379"]
          workingDir: /data
          ports: [{name: sentinel, containerPort: 26379}]
          envFrom:
            - secretRef: {name: redis}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: DOMAIN, value: redis.$(NAMESPACE).svc}
            - {name: REDIS_FIRST, value: "redis-0.$(DOMAIN):6379"}
            - name: REDIS_SENTINELS
              value: redis-0.$(DOMAIN):26379 redis-1.$(DOMAIN):26379 redis-2.$(DOMAIN):26379
          readinessProbe:
            tcpSocket: {port: sentinel}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/fleet/redis, readOnly: true}
            - {name: tls, mountPath: /etc/fleet/tls, readOnly: true}
            - {name: sentinel, mountPath: /data}
      volumes:
        - name: files
          configMap: {name: redis-files}
        - name: tls
          secret:
            secretName: redis-tls
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata: {name: server}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
    - metadata: {name: sentinel}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: redis
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-redis}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The members must find each other before any is ready.
  selector: {app.kubernetes.io/name: fleet-redis}
  ports:
    - {name: server, port: 6379, targetPort: server}
    - {name: sentinel, port: 26379, targetPort: sentinel}
