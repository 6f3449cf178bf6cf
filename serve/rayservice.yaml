# NOT RUN: this has never been applied to a Kubernetes cluster. Only its Serve config is checked, by the tests.
#
# It needs the KubeRay operator, the image from serve/Dockerfile in a registry that the cluster can pull from, and a
# ReadWriteMany claim `memcap-data` that holds model/ and memory/, on a file system whose locks work across machines.
#
#   kubectl create secret generic memcap --from-literal=api-token="$(openssl rand -hex 32)" \
#       --from-literal=ray-token="$(openssl rand -hex 32)"
#   kubectl apply -f serve/rayservice.yaml
#   kubectl port-forward service/memcap-serve-svc 8000
#
# The operator needs Ray's token too, to deploy the application, and this file does not give it to the operator.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: memcap
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: memcap
        route_prefix: /
        import_path: memcap_ray.serving.app:build
        args:
          model: /data/model
          memory: /data/memory
          max_replicas: 4
          shard_replicas: 2
        deployments:
          - name: captioner
            ray_actor_options:
              num_cpus: 4
              runtime_env:
                env_vars: # memcap's own, which these options would otherwise drop
                  GOMP_SPINCOUNT: "5000"
                  MALLOC_MMAP_THRESHOLD_: "33554432"
                  MALLOC_TRIM_THRESHOLD_: "1073741824"
                  MALLOC_TOP_PAD_: "134217728"
                  PILLOW_BLOCK_SIZE: "512m"
  rayClusterConfig:
    enableInTreeAutoscaling: true
    autoscalerOptions:
      env:
        - &ray-token
          name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: { name: memcap, key: ray-token }
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # which keeps the captioners and the shards off it
      template:
        spec:
          containers:
            - name: ray-head
              image: &image memcap:latest
              env: &env
                - *ray-token
                - name: MEMCAP_API_TOKEN
                  valueFrom:
                    secretKeyRef: { name: memcap, key: api-token }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: 2, memory: 6Gi }
              volumeMounts: &mounts
                - { name: data, mountPath: /data }
          volumes: &volumes
            - name: data
              persistentVolumeClaim: { claimName: memcap-data }
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: 4, memory: 8Gi }
                volumeMounts: *mounts
            volumes: *volumes
