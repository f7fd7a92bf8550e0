# The model server alone, for CPUs: it has no torch, Prefect or NVTabular. Build it from the project's root:
#   docker build -f infra/serving.Dockerfile -t ctrflow-serving .
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE} AS build

# The requirements have a layer of their own, so that a change to ctrflow's code does not install them again.
COPY infra/constraints.txt infra/serving-requirements.txt /source/infra/
RUN python3.11 -m venv /opt/ctrflow \
    && /opt/ctrflow/bin/pip install --no-cache-dir -c /source/infra/constraints.txt -r /source/infra/serving-requirements.txt
COPY . /source
RUN /opt/ctrflow/bin/pip install --no-cache-dir --no-deps /source

FROM ${BASE}
RUN useradd --create-home --uid 1000 ctrflow \
    && install -d -o ctrflow /state /traffic
COPY --from=build /opt/ctrflow /opt/ctrflow

ENV PATH=/opt/ctrflow/bin:$PATH \
    CTRFLOW_HOME=/state \
    NUMBA_CACHE_DIR=/state/numba \
    DO_NOT_TRACK=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    PYTHONUNBUFFERED=1
USER 1000
WORKDIR /state
EXPOSE 8000 8001
CMD ["ctrflow", "--help"]
