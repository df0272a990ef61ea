# From the repository root:
#   docker build -f deploy/Dockerfile -t kqn-dist:cpu --build-arg TORCH_INDEX=URL_OF_THE_CPU_WHEELS .
#   docker build -f deploy/Dockerfile -t kqn-dist:cuda --build-arg VARIANT=cuda .
# PyTorch's CUDA wheels bring their own libraries, so both variants start from the same image.
FROM python:3.14-slim-bookworm

ARG VARIANT=cpu
ARG TORCH_INDEX=
ENV PIP_NO_CACHE_DIR=1

# numba's threads need libgomp, and KubeRay's start-up and health scripts call wget.
# Triton builds its launchers with a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-noto-cjk libgomp1 procps wget \
        $([ "$VARIANT" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /tmp/source/
COPY deploy/install.sh /tmp/source/deploy/
COPY kqn_dist /tmp/source/kqn_dist
RUN /tmp/source/deploy/install.sh /tmp/source "$VARIANT" && rm -rf /tmp/source
COPY jobs /opt/kqn-dist/jobs

# Without that file in its home, a Ray head asks cloud metadata addresses who its provider is.
RUN useradd --create-home --uid 1000 kqn \
    && echo '{}' > /home/kqn/ray_bootstrap_config.yaml \
    && install -d -o kqn /data
USER 1000
WORKDIR /home/kqn
# GKE mounts the NVIDIA driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV HOME=/home/kqn \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
CMD ["kqn-dist", "--help"]
