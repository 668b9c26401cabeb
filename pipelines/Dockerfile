# A worker image for Dataflow, Flink and Spark, without torch. It needs the versions of the machine that submits the job.
# On that machine, this prints the command that builds it so, from the root of the checkout:
#   python -m bertscale.pipelines.image REGISTRY/bertscale-worker
ARG PYTHON=3.11
ARG BEAM=2.78.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM}

ARG PINS="--constraint /src/constraints.txt"
COPY pyproject.toml constraints.txt README.md LICENSE pipelines/worker-requirements.txt /src/
RUN pip install --no-cache-dir -r /src/worker-requirements.txt ${PINS}
COPY bertscale /src/bertscale
COPY conf /src/conf
COPY pipelines /src/pipelines
RUN pip install --no-cache-dir --no-deps /src
