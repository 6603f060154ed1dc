# Only the engines may reach pdkv's ports. It is the fence that PDKV_DATA_PORT_FENCED would rely on.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines
spec:
  podSelector: &engines
    matchLabels:
      app: llm
    matchExpressions:
      - key: role
        operator: In
        values: [prompt, decode]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *engines
      ports:
        - port: 7100  # each engine's control port: 7100 + its data-parallel rank
          endPort: 7163
        - port: 26000  # PDKV_PORTS: each rank's control port and data port
          endPort: 26099
    - from:
        - podSelector:
            matchLabels:
              app: llm
              role: router
      ports:
        - port: 8000
        - port: 9400
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 8000  # vLLM's /metrics is on the port of its API
        - port: 9400
