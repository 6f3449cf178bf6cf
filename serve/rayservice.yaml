# This has not been applied to a Kubernetes cluster. Its fields are those of KubeRay 1.6's API reference.
#
# It needs that operator, the image from serve/Dockerfile in a registry that the cluster can pull from, and a model and a
# bank in S3. Add AWS_ENDPOINT_URL to the secret for a server other than Amazon's. Every request needs one of the
# two memcap tokens, of which the second can only caption. With neither, the application does not start.
#
#   kubectl create secret generic memcap-ray --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl create secret generic memcap --from-literal=MEMCAP_API_TOKEN="$(openssl rand -hex 32)" \
#       --from-literal=MEMCAP_CAPTION_TOKEN="$(openssl rand -hex 32)" \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... --from-literal=AWS_REGION=...
#   kubectl apply -f serve/rayservice.yaml
#   kubectl port-forward service/memcap-serve-svc 8000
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
          model: s3://bucket/run/model
          memory: s3://bucket/run/memory
          min_replicas: 2
          max_replicas: 4
          shard_replicas: 2
        deployments:
          - name: captioner
            ray_actor_options:
              num_cpus: 4
              num_gpus: 0
              runtime_env:
                env_vars: # memcap's own, which these options would otherwise drop
                  GOMP_SPINCOUNT: "5000"
                  MALLOC_MMAP_THRESHOLD_: "33554432"
                  MALLOC_TRIM_THRESHOLD_: "1073741824"
                  MALLOC_TOP_PAD_: "134217728"
                  PILLOW_BLOCK_SIZE: "512m"
  rayClusterConfig:
    rayVersion: "2.61.0" # the operator reads this to know that Ray has tokens
    authOptions: # it gives the token to every pod, and uses it to deploy the application
      mode: token
      secretName: memcap-ray
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # which keeps the captioners and the shards off it
      template:
        spec:
          containers:
            - name: ray-head
              image: &image memcap:latest
              envFrom: &secrets
                - secretRef: { name: memcap }
              env: # so that a silent node is given up after about 12 s, and not a minute
                - { name: RAY_health_check_period_ms, value: "1000" }
                - { name: RAY_health_check_timeout_ms, value: "2000" }
                - { name: RAY_health_check_failure_threshold, value: "4" }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: 2, memory: 6Gi }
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
                envFrom: *secrets
                resources:
                  limits: { cpu: 4, memory: 8Gi } # the shards also keep their segments on the pod's disk
