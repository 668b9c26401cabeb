# A worker image for Dataflow, Flink and Spark, without torch. From the root of the checkout:
#   docker build -f pipelines/Dockerfile -t REGISTRY/bertscale-worker .
# Beam needs the same Python and Beam versions here as where the job is submitted.
ARG PYTHON=3.11
ARG BEAM=2.78.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM}

COPY pyproject.toml constraints.txt README.md LICENSE pipelines/worker-requirements.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt -r /src/worker-requirements.txt
COPY bertscale /src/bertscale
COPY conf /src/conf
COPY pipelines /src/pipelines
RUN pip install --no-cache-dir --no-deps /src
