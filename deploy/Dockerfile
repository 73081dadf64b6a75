# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t longleaf:0.1.0-cpu .
#   docker build -f deploy/Dockerfile --target cuda -t longleaf:0.1.0-cuda .
#
# Both are Debian, whose libraries the project is built against. The CUDA stages take only NVIDIA's
# files from its image, whose C library must be no newer than Debian's.
ARG BASE=debian:12-slim
ARG CUDA=nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${CUDA} AS toolkit
ARG NCCL=2.28.9-1+cuda13.0
RUN apt-get update && apt-get install -y --allow-change-held-packages --allow-downgrades \
    libnccl2=${NCCL} libnccl-dev=${NCCL}

FROM ${BASE} AS source
WORKDIR /src
COPY . .

FROM source AS package-cpu
RUN --mount=type=cache,target=/root/.cache/ccache ./dev package

FROM source AS package-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
COPY --from=toolkit /usr/include/nccl.h /usr/local/cuda/include/
RUN --mount=type=cache,target=/root/.cache/ccache ./dev package

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home longleaf && \
    install -d -o longleaf -g longleaf /models /contexts
ENV HF_HOME=/models XDG_CACHE_HOME=/models/cache LONGLEAF_HOST=0.0.0.0
EXPOSE 8000 50051 50052
ENTRYPOINT ["longleaf"]
CMD ["serve"]

FROM runtime AS cuda
# Without the verbs library and its providers, NCCL passes over InfiniBand and RoCE and uses TCP.
RUN --mount=from=package-cuda,source=/src/build,target=/package \
    apt-get update && apt-get install -y --no-install-recommends /package/longleaf_*.deb \
      libibverbs1 ibverbs-providers && \
    rm -rf /var/lib/apt/lists/*
COPY --from=toolkit /usr/local/cuda/lib64/libcublasLt.so.13 \
     /usr/lib/x86_64-linux-gnu/libnccl.so.2 /usr/local/lib/
RUN ldconfig
# GKE mounts the driver under /usr/local/nvidia, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

# Last, so that it is the default.
FROM runtime AS cpu
RUN --mount=from=package-cpu,source=/src/build,target=/package \
    apt-get update && apt-get install -y --no-install-recommends /package/longleaf_*.deb && \
    rm -rf /var/lib/apt/lists/*
USER 10001:10001
