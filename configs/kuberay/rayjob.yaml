# A run on KubeRay. If the head's pod or the launcher is lost, the job is tried again, and the same command resumes it.
# Give an image that has slime-run[sglang,megatron], and a ReadWriteMany volume with configs/ copied to it.
#
#   kubectl apply -f configs/kuberay/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: slime-run-qwen3
spec:
  entrypoint: slime-run launch /shared/configs/qwen3-1.7b-8gpu.yaml --run-dir /shared/runs/qwen3 --address auto metrics.host=0.0.0.0
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Only the launcher and the supervisor run here.
      template:
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: ray-head
              image: &image my-slime-run-image
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: slime-metrics, containerPort: 9400}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: slime-run-shared}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "64", memory: 256Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
