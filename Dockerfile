# The server's image. docs/deployment.md describes the build arguments.
#
#   docker build -t vecreduce:0.2.0 .
#   docker build -t vecreduce:0.2.0-cpu --build-arg CUDA=OFF .

# Neither needs CUDA: its runtime is linked into the server, and the driver comes from the node.
ARG BUILD_IMAGE=debian:12-slim
ARG RUNTIME_IMAGE=debian:12-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BUILD_IMAGE} AS build
RUN apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends ca-certificates >/dev/null
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src/
ARG CUDA=ON
ARG CUDA_ARCHITECTURES=
ARG CMAKE_BUILD_PARALLEL_LEVEL=
# The cache keeps the downloaded packages and the compiled objects for the next build.
RUN --mount=type=cache,id=vecreduce,target=/root/.cache,sharing=locked \
    MAMBA_ROOT_PREFIX=/root/.cache/mamba /src/release/build-server.sh && \
    mv /src/build/release/server /server && rm -rf /src/build

# After ./run wheel, `--build-context server=build/release/server` stands in for all of the above.
FROM scratch AS server
COPY --from=build /server/ /

FROM ${RUNTIME_IMAGE}
COPY --from=server / /opt/vecreduce/
# A new volume mounted here takes this folder's owner.
RUN install -d -o 10001 -g 10001 /var/lib/vecreduce && \
    ln -s /opt/vecreduce/bin/vecreduce-server /usr/local/bin/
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
