# From the repository's root: docker build -f deploy/Dockerfile -t vivad .
# CUDA 13.0 needs driver 580 or later on the host.
ARG CUDA=13.0.2

FROM rust:1.95-slim-bookworm AS rust

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --features cuda \
    && install --strip target/release/vivad /usr/local/bin/vivad

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
# curl is for Compose's health check.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /models --no-create-home --shell /usr/sbin/nologin vivad \
    && install --directory --owner vivad --group vivad /models
COPY --from=build /usr/local/bin/vivad /usr/local/bin/vivad
# Only /models is written to: the downloads, and the kernels that the first start compiles and tries.
ENV HF_HOME=/models/hub-cache CUDA_CACHE_PATH=/models/cuda-cache XDG_CACHE_HOME=/models/cache
USER 10001:10001
WORKDIR /etc/vivad
EXPOSE 50051 8080
ENTRYPOINT ["vivad"]
CMD ["serve", "--grpc=0.0.0.0:50051", "--http=0.0.0.0:8080"]
