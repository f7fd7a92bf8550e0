# The whole product: the worker, Prefect, MLflow, and a model server that can use a GPU. Build it from the project's root:
#   docker build -f infra/Dockerfile -t ctrflow .
# torch's wheel brings CUDA's libraries, so the host needs only the driver and NVIDIA's container toolkit.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Triton compiles a launcher for each kernel. git names the commit of a pipeline's folder.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc git libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN python3.11 -m venv /opt/ctrflow \
    && /opt/ctrflow/bin/pip install --no-cache-dir -c /source/infra/constraints.txt "/source[delta,iceberg,nvtabular,sql,team]" \
    && useradd --create-home --uid 1000 ctrflow \
    && install -d -o ctrflow /state /traffic

ENV PATH=/opt/ctrflow/bin:$PATH \
    CTRFLOW_HOME=/state \
    NUMBA_CACHE_DIR=/state/numba \
    PREFECT_UI_STATIC_DIRECTORY=/state/prefect-ui \
    DO_NOT_TRACK=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PYTHONUNBUFFERED=1
USER ctrflow
WORKDIR /state
CMD ["ctrflow", "--help"]
