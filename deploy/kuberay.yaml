# A Ray cluster for `sapwood jobs` and `sapwood deploy`, for the KubeRay operator. See docs/jobs.md.
# Put your own image in place of REGISTRY/sapwood, and your own sizes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sapwood
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Ti}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sapwood
spec:
  rayVersion: "2.61.0"
  # The operator makes a Secret named as the cluster, and gives every container its token.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    # Nothing is placed on the head. It watches the jobs, and holds uploads in memory for a while.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: ray
            image: &image REGISTRY/sapwood
            env: &env
              - {name: SAPWOOD_HOME, value: /shared/sapwood}
              - {name: HF_HOME, value: /shared/huggingface}
            # For HF_TOKEN, AWS_ACCESS_KEY_ID, WANDB_API_KEY and the like.
            envFrom: &keys
              - secretRef: {name: sapwood-keys, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {cpu: "4", memory: 32Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: sapwood}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              env: *env
              envFrom: *keys
              resources:
                requests: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8"}
                limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8"}
              volumeMounts: *mounts
          volumes: *volumes
    # Classic runs, and rollout workers for which the GPUs' nodes have no cores left.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          securityContext: *user
          containers:
            - name: ray
              image: *image
              env: *env
              envFrom: *keys
              resources:
                requests: {cpu: "16", memory: 64Gi}
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts: *mounts
          volumes: *volumes
