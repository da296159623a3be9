# For the Prometheus Operator, which ignores the pods' prometheus.io annotations.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tierstore
  namespace: tierstore
spec:
  jobLabel: app.kubernetes.io/name # alerts.yml expects job="tierstore"
  selector:
    matchLabels:
      app.kubernetes.io/name: tierstore
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
