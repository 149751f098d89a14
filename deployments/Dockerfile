# From the repository's root:  docker build -f deployments/Dockerfile -t fsengine .
FROM python:3.15-slim

# LightGBM needs the OpenMP runtime.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

RUN useradd --create-home --uid 1000 --user-group fsengine
WORKDIR /src
COPY pyproject.toml README.md ./
COPY fsengine fsengine
COPY tasks tasks
COPY flows flows
ARG EXTRAS=s3
RUN pip install --no-cache-dir ".[${EXTRAS}]"

# Kubernetes can verify runAsNonRoot only for a numeric user.
USER 1000
WORKDIR /home/fsengine
ENV DO_NOT_TRACK=1 NUMBA_CACHE_DIR=/home/fsengine/.cache/numba
# Compile the default method's kernels into the image; otherwise each container would do so.
RUN python -c "import fsengine, fsengine.demo as demo; fsengine.select(demo.churn(), 'churned')"
