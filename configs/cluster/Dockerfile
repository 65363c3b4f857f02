# One image for the head, the workers and jobs. From the repository's root:
#   docker build -f configs/cluster/Dockerfile -t fulmen:0.1.0 .
FROM python:3.11-slim

# KubeRay's probes call wget, and `ray up` copies files with rsync over SSH.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 fulmen

# Ray's autoscaler reaches AWS through boto3. Add what your UDFs and model checks import.
COPY pyproject.toml constraints.txt LICENSE README.md /source/
COPY fulmen /source/fulmen
COPY configs /source/configs
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[demo,kafka,postgres,redis,s3]" boto3

ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=1 \
    RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S=15

# Compiled kernels are kept for each kind of processor, so one is named that every node has. On ARM, use neoverse-n1.
ARG PROCESSOR=x86-64-v3
ENV NUMBA_CPU_NAME=$PROCESSOR \
    NUMBA_CPU_FEATURES="" \
    NUMBA_CACHE_DIR=/home/fulmen/kernels

# `ray up` mounts its token and its config in the home that this variable names, or else in root's.
ENV HOME=/home/fulmen
USER 1000
WORKDIR /home/fulmen
RUN ["python", "/source/configs/cluster/compile_kernels.py"]
