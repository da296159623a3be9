# One tierstore on each GPU node. docs/guides/kubernetes.md says what to change first.
apiVersion: v1
kind: Namespace
metadata:
  name: tierstore
  labels:
    pod-security.kubernetes.io/enforce: privileged # the other levels forbid hostPath
---
# Bind a cloud role to this, for S3 without keys.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tierstore
  namespace: tierstore
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tierstore
  namespace: tierstore
data:
  tierstore.toml: |
    device = "cuda:0"
    vram = "50%"
    ram = "75%" # of the container's memory limit
    log-format = "json"
    drain-timeout = "30s"

    # [[models]]
    # path = "s3://models/llama"
    # warm = true
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierstore
  namespace: tierstore
  labels:
    app.kubernetes.io/name: tierstore
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tierstore
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 5% # with no surge: two pods cannot share a node's socket
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tierstore
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: tierstore
      runtimeClassName: nvidia
      enableServiceLinks: false # a Service named tierstore would set TIERSTORE_ variables
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      terminationGracePeriodSeconds: 60 # outlasts drain-timeout
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes host folders for root, and fsGroup does not apply to them.
        - name: own-folders
          image: busybox:1.37
          command: [chown, "65532:65532", /var/cache/tierstore, /run/tierstore]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/tierstore}
            - {name: socket, mountPath: /run/tierstore}
      containers:
        - name: tierstore
          image: registry.example.com/tierstore:0.1.0
          args:
            - serve
            - --config=/etc/tierstore/tierstore.toml
            - --socket=/run/tierstore/control.sock
            - --metrics=:9464
            - --cache-dir=/var/cache/tierstore
            - --cache-size=70%
          env:
            # Sees the GPUs without claiming one, which leaves them to the engines' pods.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          envFrom:
            # HF_TOKEN, or AWS_ACCESS_KEY_ID and the like.
            - secretRef: {name: tierstore-origin, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          # /healthz answers while models load, so a long download is never killed.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 64Gi}
            limits: {memory: 64Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/tierstore, readOnly: true}
            - {name: cache, mountPath: /var/cache/tierstore}
            - {name: socket, mountPath: /run/tierstore}
      volumes:
        - name: config
          configMap: {name: tierstore}
        - name: cache # on the node's NVMe
          hostPath: {path: /mnt/nvme/tierstore, type: DirectoryOrCreate}
        - name: socket # the folder, since each start makes a new socket
          hostPath: {path: /run/tierstore, type: DirectoryOrCreate}
