# A StatefulSet needs a service, though nothing dials a worker.
apiVersion: v1
kind: Service
metadata:
  name: coli-worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: coli, app.kubernetes.io/component: worker}
---
# A worker's volume holds its share and its identity, so a restarted pod fetches nothing again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coli-worker
spec:
  serviceName: coli-worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coli
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      # Service links would define COLI_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Workers on one node share its disk and memory bandwidth.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: worker
          image: coli
          args: [worker]
          env:
            - name: COLI_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: coli, key: COLI_CLUSTER_TOKEN}
            - {name: COLI_COORDINATOR, value: "coli-coordinator:9100"}
            - {name: COLI_STATE_DIR, value: /shares}
            - {name: HF_HOME, value: /shares/huggingface}
            - {name: COLI_LOG_FORMAT, value: json}
            - {name: OTEL_SERVICE_NAME, value: coli-worker}
          # No liveness probe: a restart would empty the cache, and not bring a coordinator back.
          readinessProbe:
            exec:
              command: [coli-healthcheck, worker]
            periodSeconds: 15
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shares, mountPath: /shares}
  volumeClaimTemplates:
    - metadata: {name: shares}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
