# A running cluster: serve deploy serve/cluster.yaml
# Give paths or URIs that every node can read. Relative ones start from the folder where `ray start` ran.
# Set MEMCAP_API_TOKEN on the nodes before `ray start`. Without a token it cannot be edited, or leave 127.0.0.1.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # 0.0.0.0 lets other machines in, given a token
  port: 8000
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60" # by default, a proxy that starts slowly on a busy machine is killed

applications:
  - name: memcap
    route_prefix: /
    import_path: memcap_ray.serving.app:build
    args:
      model: runs/demo/model
      memory: runs/demo/star-memory
      min_replicas: 2 # on different nodes, like the shards
      max_replicas: 4
      shard_replicas: 2 # on different nodes, so that losing one loses no shard
      shard_gpus: 0 # 0.25 puts four shard actors on one GPU
      degraded: false
      redact: false
    deployments:
      - name: captioner
        ray_actor_options:
          num_cpus: 1 # and as many threads
          num_gpus: 0 # with 0 it stays on the CPU; 0.25 leaves room on one GPU for all four
          runtime_env:
            env_vars: # memcap's own, which these options would otherwise drop
              GOMP_SPINCOUNT: "5000"
              MALLOC_MMAP_THRESHOLD_: "33554432"
              MALLOC_TRIM_THRESHOLD_: "1073741824"
              MALLOC_TOP_PAD_: "134217728"
              PILLOW_BLOCK_SIZE: "512m"
