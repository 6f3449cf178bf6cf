# One machine: serve run serve/config.yaml
# As it stands, this serves what `memcap demo` wrote. With MEMCAP_API_TOKEN set, requests need it, and can edit.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # without this line Serve listens on every interface, which needs a token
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
    deployments:
      - name: captioner
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
          num_gpus: 0 # 1 for a GPU
          runtime_env:
            env_vars: # memcap's own, which these options would otherwise drop
              GOMP_SPINCOUNT: "5000"
              MALLOC_MMAP_THRESHOLD_: "33554432"
              MALLOC_TRIM_THRESHOLD_: "1073741824"
              MALLOC_TOP_PAD_: "134217728"
              PILLOW_BLOCK_SIZE: "512m"
