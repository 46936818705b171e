# The image of every Ray pod: head, workers and the pod that submits a RayJob.
FROM python:3.11-slim-bookworm

COPY pyproject.toml README.md /src/
COPY runtime /src/runtime
COPY actors /src/actors
# Into the system's Python, since KubeRay may start Ray from a login shell, which resets PATH.
RUN pip install --no-cache-dir "/src[jobs,postgres]" \
    && useradd --create-home --uid 1000 ray

COPY examples /app/examples
WORKDIR /app
USER 1000
