# The decode pool. These manifests have not run on a cluster; see docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode-weights-v1
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1  # this needs a spare node's NPUs; without one, exchange the two numbers
      maxUnavailable: 0
  selector:
    matchLabels: &labels
      app: llm
      role: decode
      weights: weights-v1
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a service's variables could be taken for PDKV_* or VLLM_* settings
      terminationGracePeriodSeconds: 510  # the drain's deadline, vLLM's shutdown timeout, and 30 s
      initContainers:
        - name: monitor
          image: &image example.invalid/vllm-ascend-pdkv:0.3.0
          restartPolicy: Always  # a sidecar: it starts before the engine, and stops after it
          command:
            - pdkv
            - monitor
            - --agent=$(POD_IP):7100
            - --data-parallel-size=2
            - --host=$(POD_IP)
            - --port=9400
          env: &env
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: PDKV_LISTEN
              value: $(POD_IP):7100
            - name: PDKV_PORTS
              value: 26000-26099
            - name: PDKV_SECRET_FILE
              value: /etc/pdkv/secret
          ports:
            - name: monitor
              containerPort: 9400
          readinessProbe:
            httpGet:
              path: /ready
              port: 9400
            periodSeconds: 5
            timeoutSeconds: 4  # the monitor takes 2 s to report a frozen engine
            failureThreshold: 2
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - &secret
              name: secret
              mountPath: /etc/pdkv
              readOnly: true
      containers:
        - name: engine
          image: *image
          args:  # not `command`, so that the image's entry point sources CANN's set_env.sh
            - vllm
            - serve
            - /models/weights-v1
            - --served-model-name=llm
            - --host=$(POD_IP)
            - --port=8000
            - --tensor-parallel-size=4
            - --data-parallel-size=2
            - --shutdown-timeout=300
            - --kv-transfer-config
            - '{"kv_connector":"PdkvConnector","kv_role":"kv_consumer","kv_load_failure_policy":"recompute"}'
          env: *env
          securityContext:
            capabilities:
              add: [NET_ADMIN]  # for the gate on the data ports
          ports:
            - name: http
              containerPort: 8000
          startupProbe:  # the other probes of this container wait until the model has loaded
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:  # it asks the monitor, and is here so that the engine is what restarts
            httpGet:
              path: /live
              port: 9400
            periodSeconds: 10
            timeoutSeconds: 4
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - pdkv drain "$PDKV_LISTEN" --engine-count 2 --idle 30s --deadline 3m
          resources:
            limits:
              huawei.com/Ascend910: 8
          volumeMounts:
            - *secret
            - name: models
              mountPath: /models
              readOnly: true
            - name: device-ips
              mountPath: /etc/hccn.conf
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: secret
          secret:
            secretName: pdkv
        - name: models
          persistentVolumeClaim:
            claimName: models
            readOnly: true
        - name: device-ips
          hostPath:
            path: /etc/hccn.conf
            type: File
        - name: shm
          emptyDir:
            medium: Memory
