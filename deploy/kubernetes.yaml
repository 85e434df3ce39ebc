# Three replicas of the image that deploy/Dockerfile builds. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runnel
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: runnel }
  template:
    metadata:
      labels: { app: runnel }
    spec:
      terminationGracePeriodSeconds: 600 # SIGTERM lets the requests in progress finish
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: runnel
          image: runnel:0.1.0 # push the image to your registry, and set its name here
          args: [-hf, "LiquidAI/LFM2.5-350M-GGUF:Q8_0", --cache-ram, "1024"]
          ports:
            - { name: http, containerPort: 8080 }
          resources: # the CPU limit sets the number of threads
            limits: { cpu: 4, memory: 4Gi }
          startupProbe: # ten minutes to download and load
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          lifecycle:
            preStop: # SIGTERM closes the port, so wait until routers have removed the endpoint
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: cache, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: runnel
spec:
  selector: { app: runnel }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runnel
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: runnel }
