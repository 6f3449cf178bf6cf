# NOT RUN: this image has never been built or started.
#
#   docker build -f serve/Dockerfile -t memcap .
#   docker run --shm-size 1g -p 127.0.0.1:8000:8000 -e MEMCAP_API_TOKEN --user "$(id -u)" -v "$PWD/runs/demo:/data" memcap
#
# It listens on every interface of its container, so it does not start without a token.
# Add `-v memcap-home:/home/memcap` to keep the downloaded and converted models, or each start makes them again.
# It is also the image for every pod of serve/rayservice.yaml and jobs/rayjob.yaml.
FROM python:3.11-slim

# KubeRay's probes call wget, and scoring runs on Java. A GPU needs no C compiler: see memcap_ray/core/devices.py.
RUN apt-get update && apt-get install -y --no-install-recommends wget default-jre-headless && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY configs /source/configs
COPY memcap_ray /source/memcap_ray
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -rf /source

# Any user may be given with --user, so the home is open to all.
RUN useradd --uid 1000 --create-home memcap && chmod 1777 /home/memcap
USER 1000
WORKDIR /home/memcap
ENV HOME=/home/memcap USER=memcap RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8000/healthz"]
CMD ["memcap", "serve", "--model", "/data/model", "--memory", "/data/memory", "--host", "0.0.0.0"]
