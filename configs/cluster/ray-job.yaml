# A backfill on a cluster of its own, which grows with the work and is deleted after it. For KubeRay 1.6 or newer.
# It needs the image and the Secret that ray-service.yaml does, and a volume claim named fulmen-training with the rows.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fulmen-backfill
spec:
  entrypoint: fulmen backfill /training/rows.parquet --time ts --model ranker --out /training/features.parquet
  runtimeEnvYAML: |
    env_vars:
      FULMEN_RAY_ADDRESS: auto
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        dashboard-host: 0.0.0.0
        num-cpus: "0"
      template:
        spec:
          enableServiceLinks: false
          restartPolicy: Never
          securityContext:
            fsGroup: 1000
          containers:
            - name: ray-head
              image: fulmen:0.1.0
              envFrom:
                - secretRef:
                    name: fulmen-stores
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: training, mountPath: /training}
          volumes:
            - name: training
              persistentVolumeClaim:
                claimName: fulmen-training
    workerGroupSpecs:
      - groupName: backfill
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: fulmen:0.1.0
                envFrom:
                  - secretRef:
                      name: fulmen-stores
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi}
