# This has not been applied to a Kubernetes cluster. Its fields are those of KubeRay 1.6's API reference.
#
# It trains a captioner and builds its bank on four GPUs, with the image and the two secrets of serve/rayservice.yaml.
# Add MLFLOW_TRACKING_URI to the secret `memcap`, or the run's records end with the cluster.
#
#   kubectl apply -f jobs/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: memcap-train
spec:
  entrypoint: memcap run flickr8k data.source=s3://bucket/captions.csv data.images=s3://bucket/images out=s3://bucket/run train.gpu=true
  backoffLimit: 2 # each try has a new cluster, and resumes from the checkpoint in S3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: memcap-ray
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image memcap:latest
              envFrom: &secrets
                - secretRef: { name: memcap }
              resources:
                limits: { cpu: 2, memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: { cpu: 8, memory: 32Gi, nvidia.com/gpu: 1 }
