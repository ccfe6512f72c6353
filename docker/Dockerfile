# From the repository's root: docker build -f docker/Dockerfile --build-arg DEVICE=cuda -t nibble:cuda .
# The linter cannot tell that DEVICE picks a stage.
# tally global ignore=tally/no-unreachable-stages
ARG DEVICE=cpu

FROM ubuntu:24.04 AS cpu
ENV SGLANG_BUILD=cpu

# SGLang compiles kernels when it starts, so it needs nvcc.
FROM nvidia/cuda:13.2.0-devel-ubuntu24.04 AS cuda
ENV SGLANG_BUILD=gpu

FROM ${DEVICE}

# Triton needs a C compiler at run time. KubeRay's probes need wget, and the RayJob's hooks procps.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates libnuma1 procps python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

# uv fetches Python 3.13, into a folder that every user can read.
ENV UV_PYTHON_INSTALL_DIR=/opt/python
WORKDIR /opt/nibble

# SGLang's environment first, as it changes the least.
COPY Makefile ./
COPY engine engine
RUN UV_NO_CACHE=1 make sglang

COPY . .
RUN .tools/bin/uv venv --python 3.13 .venv \
    && .tools/bin/uv pip install --no-cache --python .venv/bin/python --compile-bytecode --constraint constraints.txt .

# Without this file in HOME, Ray probes cloud metadata addresses, even with usage statistics off.
RUN useradd --create-home --uid 10001 nibble \
    && echo "provider: {type: local}" > /home/nibble/ray_bootstrap_config.yaml \
    && install -d -o nibble -g nibble /data
ENV HOME=/home/nibble \
    PATH=/opt/nibble/.venv/bin:$PATH \
    NIBBLE_SGLANG_PYTHON=/opt/nibble/.venv-sglang/bin/python \
    HF_HOME=/data/cache/huggingface \
    RAY_JOB_STOP_WAIT_TIME_S=900 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
USER 10001
WORKDIR /home/nibble
CMD ["nibble", "--help"]
