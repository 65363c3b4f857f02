# For KubeRay 1.6 or newer. It needs the image built from the Dockerfile beside it, and a Secret named fulmen-stores
# with FULMEN_REGISTRY_URL, FULMEN_LOG_URL and FULMEN_ONLINE_URL. Clients call http://fulmen-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: fulmen
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      log_level: ERROR
      enable_access_log: false
    applications:
      - name: fulmen
        route_prefix: /
        import_path: fulmen.serve.application:build
        args:
          replicas: "2:16"
          json_logs: true
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        dashboard-host: 0.0.0.0
        # Keeps replicas off the head.
        num-cpus: "0"
      template:
        spec:
          # Else a Service named fulmen would set FULMEN_PORT.
          enableServiceLinks: false
          restartPolicy: Never
          containers:
            - name: ray-head
              image: fulmen:0.1.0
              env: &header-timeout
                # Serve has no variable for these rules, but copies this one into HAProxy's defaults.
                - {name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM, value: "leastconn\n    timeout http-request 10s\n    unique-id-header x-request-disconnect-disabled\n    unique-id-format ?1"}
              envFrom:
                - secretRef:
                    name: fulmen-stores
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 1
        minReplicas: 1
        maxReplicas: 6
        rayStartParams:
          # Three replicas, and a core left for HAProxy, ingest and UDFs.
          num-cpus: "3"
        template:
          spec:
            enableServiceLinks: false
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: fulmen:0.1.0
                env: *header-timeout
                envFrom:
                  - secretRef:
                      name: fulmen-stores
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
