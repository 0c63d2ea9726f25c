# The server's image. docs/deployment.md describes the build arguments.
#
#   docker build -t vecreduce:0.2.0 .
#   docker build -t vecreduce:0.2.0-cpu --build-arg CUDA=OFF .

# Debian or Ubuntu. The runtime's glibc must be as new as the builder's. Neither needs CUDA: its
# runtime is linked into the server, and the driver comes from the node.
ARG BUILD_IMAGE=debian:12-slim
ARG RUNTIME_IMAGE=debian:12-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BUILD_IMAGE} AS build
RUN apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends \
      ca-certificates ccache cmake g++ ninja-build pkg-config >/dev/null

# The distributions' gRPC 1.51 has known remote crashes, so the libraries are conda-forge's.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY deploy/image/ /src/deploy/image/
RUN micromamba create -q -y -p /opt/vecreduce -c conda-forge -f /src/deploy/image/libraries.txt
ARG CUDA=ON
RUN if [ "$CUDA" = ON ]; then \
      micromamba create -q -y -p /opt/cuda -c conda-forge -f /src/deploy/image/cuda.txt; \
    fi

COPY . /src/
# T4, A100, A10, L4, H100, B200 and RTX Blackwell, then PTX for later cards.
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90a-real;100-real;120-real;120-virtual"
RUN --mount=type=cache,id=vecreduce,target=/ccache \
    export CCACHE_DIR=/ccache CUDAARCHS="$CUDA_ARCHITECTURES" CUDACXX=/opt/cuda/bin/nvcc && \
    cmake -S /src -B /build -G Ninja -DVECREDUCE_CUDA="$CUDA" -DVECREDUCE_TESTS=OFF \
      -DVECREDUCE_TOOLS=OFF -DCMAKE_PREFIX_PATH=/opt/vecreduce \
      -DCMAKE_EXE_LINKER_FLAGS="-L/opt/vecreduce/lib -Wl,-rpath,/opt/vecreduce/lib" \
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache && \
    ninja -C /build -j "$(nproc)" vecreduce-server

# Only the libraries that the server loads, in the folder where it looks for them.
RUN mkdir -p /out/opt/vecreduce/lib /out/usr/local/bin && \
    cp /build/bin/vecreduce-server /out/usr/local/bin/ && \
    ldd /build/bin/vecreduce-server | grep -o '/opt/vecreduce/[^ ]*' | \
      xargs cp -L -t /out/opt/vecreduce/lib && \
    strip --strip-debug /out/opt/vecreduce/lib/*

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/ /
# A new volume mounted here takes this folder's owner.
RUN install -d -o 10001 -g 10001 /var/lib/vecreduce
VOLUME /var/lib/vecreduce
USER 10001:10001
# For the NVIDIA Container Toolkit, and for the driver's cache of kernels compiled from PTX.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_PATH=/tmp/cuda-cache
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["vecreduce-server", "--probe=127.0.0.1:50052"]
# Flags given to the container come after these, and so replace them.
ENTRYPOINT ["vecreduce-server", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9464", \
            "--health_listen=127.0.0.1:50052", "--data_dir=/var/lib/vecreduce"]
