# The API and the dashboard.
apiVersion: v1
kind: Service
metadata:
  name: coli
spec:
  selector: {app.kubernetes.io/name: coli, app.kubernetes.io/component: coordinator}
  ports:
    - {name: http, port: 8000}
---
# Where workers dial. They must get through before the coordinator is ready, since it waits for them.
apiVersion: v1
kind: Service
metadata:
  name: coli-coordinator
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: coli, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 9100}
    - {name: quic, port: 9100, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coli-coordinator
spec:
  serviceName: coli-coordinator
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coli
      app.kubernetes.io/component: coordinator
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
      # Open replies get 30 s to finish, and the rest is for saving cached prefixes.
      terminationGracePeriodSeconds: 90
      containers:
        - name: coordinator
          image: coli
          args:
            - serve
            - --host=0.0.0.0
            - --cluster-listen=0.0.0.0:9100
            - --no-announce
            - --min-workers=1
            - --no-local-experts
          envFrom:
            - secretRef: {name: coli}
          env:
            - {name: COLI_LOG_FORMAT, value: json}
            - {name: OTEL_SERVICE_NAME, value: coli-coordinator}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 9100}
            - {name: quic, containerPort: 9100, protocol: UDP}
          # /health answers from the first second, however long the model takes to load.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata: {name: models}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 25Gi}
