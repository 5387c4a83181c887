# One image for every node. From the repository's root:
#   docker build -f deploy/Dockerfile -t REGISTRY/sapwood .
# torch's wheels bring CUDA's libraries, so the hosts need only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# Triton compiles its kernels at run time, KubeRay's probes call wget, and bubblewrap is the local sandbox.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ git wget \
    && rm -rf /var/lib/apt/lists/*

# "sglang" for that sampler, or "" for the built-in one alone. Add what your agents import.
ARG PACKAGES="vllm"
COPY pyproject.toml README.md LICENSE /opt/sapwood/
COPY src /opt/sapwood/src
RUN pip install --no-cache-dir "/opt/sapwood[ray,s3,datasets,parquet]" $PACKAGES

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
