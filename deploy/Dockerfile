# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t runnel .
#   docker run --init -p 127.0.0.1:8080:8080 -v runnel-cache:/cache runnel -hf LiquidAI/LFM2.5-350M-GGUF:Q8_0
ARG BASE=debian:12-slim

FROM mambaorg/micromamba:2 AS micromamba

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates make
WORKDIR /runnel
COPY scripts/install-toolchain.sh scripts/
RUN --mount=from=micromamba,source=/bin/micromamba,target=/usr/local/bin/micromamba scripts/install-toolchain.sh /usr/local
COPY . .
RUN make deb

FROM ${BASE}
RUN --mount=from=build,source=/runnel/build,target=/build \
    apt-get update && apt-get install --yes --no-install-recommends /build/runnel_*.deb && \
    rm -rf /var/lib/apt/lists/* && install -d -o 65532 -g 65532 /cache
USER 65532:65532
ENV HF_HOME=/cache LLAMA_ARG_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["runnel", "serve"]
