# From the repository's root: docker build -f docker/Dockerfile --build-arg DEVICE=cuda -t nibble:cuda .
# The linter cannot tell that DEVICE picks a stage.
# tally global ignore=tally/no-unreachable-stages
ARG DEVICE=cpu

FROM ubuntu:24.04 AS cpu
ENV NIBBLE_SGLANG_PYTHON=/opt/nibble/.venv-sglang/bin/python

# SGLang's own image has nvcc, and the builds of torch and of the kernels that SGLang is tested with.
FROM lmsysorg/sglang:v1.0.1 AS cuda
ENV NIBBLE_SGLANG_PYTHON=/opt/sglang/bin/python
# FlashInfer would fetch on first use any kernel that it lacks. It also makes links among its kernels, as our user.
RUN "$NIBBLE_SGLANG_PYTHON" -m flashinfer download-kernels \
    && find /opt/sglang/lib/python3*/site-packages/flashinfer_cubin -type d -exec chown 10001 {} +
# Without SGLang's environment, and without the folders that only root can read.
ENV PATH=/usr/local/cuda/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

FROM ${DEVICE}
ARG DEVICE

# Triton needs a C compiler at run time. KubeRay's probes need wget, and the RayJob's hooks procps.
# Without the RDMA libraries, NCCL falls back to TCP between nodes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates libnuma1 procps python3-venv wget \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# uv fetches Python 3.13, into a folder that every user can read.
ENV UV_PYTHON_INSTALL_DIR=/opt/python
WORKDIR /opt/nibble

# SGLang's environment first, as it changes the least.
COPY Makefile ./
COPY docker/sglang docker/sglang
RUN make .tools/bin/uv && if [ "$DEVICE" = cpu ]; then UV_NO_CACHE=1 make sglang SGLANG_BUILD=cpu; fi

COPY . .
RUN .tools/bin/uv venv --python 3.13 .venv \
    && .tools/bin/uv pip install --no-cache --python .venv/bin/python --compile-bytecode --constraint constraints.txt .

# Without this file in HOME, Ray probes cloud metadata addresses, even with usage statistics off.
RUN useradd --create-home --uid 10001 nibble \
    && echo "provider: {type: local}" > /home/nibble/ray_bootstrap_config.yaml \
    && install -d -o nibble -g nibble /data
ENV HOME=/home/nibble \
    PATH=/opt/nibble/.venv/bin:$PATH \
    HF_HOME=/data/cache/huggingface \
    RAY_JOB_STOP_WAIT_TIME_S=900 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
USER 10001
WORKDIR /home/nibble
# An environment that this user cannot run fails the build, and not the first job.
RUN "$NIBBLE_SGLANG_PYTHON" -c "import sglang"
CMD ["nibble", "--help"]
