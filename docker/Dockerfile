# From the repository's root: docker build -f docker/Dockerfile -t dist-glue .
# torch's wheel includes the CUDA libraries and NCCL, and dist_glue compiles no DeepSpeed operator, so the base needs
# only Python. The NVIDIA Container Toolkit mounts the driver.
ARG BASE_IMAGE=docker.io/library/python:3.14-slim
FROM $BASE_IMAGE
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton, which DeepSpeed imports on a GPU, builds its driver stub with gcc.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/dist-glue/venv/bin:$PATH
WORKDIR /opt/dist-glue

# torch is most of the image, so it gets a layer that code changes don't invalidate.
COPY constraints.txt ./
RUN python3.14 -m venv venv && pip install --no-cache-dir --only-binary :all: -c constraints.txt torch

COPY pyproject.toml README.md ./
COPY ds_configs ds_configs
COPY dist_glue dist_glue
RUN pip install --no-cache-dir --only-binary :all: --no-binary deepspeed -c constraints.txt .
COPY launchers launchers

# A new volume takes its owner from its mount point.
ARG USER_ID=1000
RUN useradd --create-home --no-log-init --non-unique --uid "$USER_ID" trainer \
    && install -d -o trainer /home/trainer/runs /home/trainer/.cache
USER trainer
WORKDIR /home/trainer

ENTRYPOINT ["/opt/dist-glue/launchers/local.sh"]
CMD ["--help"]
