# docker build -f deploy/Dockerfile -t coli:local .

# The builder needs cargo, a C compiler and CA certificates. The runtime needs bash, and a glibc
# no older than the builder's.
ARG BUILDER_IMAGE=rust:1-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILDER_IMAGE} AS build
WORKDIR /src
COPY . .
# A ready binary under deploy/bin/ to use in place of compiling, such as deploy/bin/coli.
ARG PREBUILT=
RUN set -e; \
    if [ -z "$PREBUILT" ]; then CARGO_PROFILE_RELEASE_STRIP=true cargo build --release --locked --bin coli; fi; \
    install -D "${PREBUILT:-target/release/coli}" /out/usr/local/bin/coli; \
    install deploy/healthcheck /out/usr/local/bin/coli-healthcheck; \
    install -D -m 644 -t /out/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt

FROM ${RUNTIME_IMAGE}
# Debian packages to add, such as the Vulkan loader and drivers that a GPU needs.
ARG PACKAGES=
RUN set -e; \
    if [ -n "$PACKAGES" ] && ! dpkg --status $PACKAGES >/dev/null 2>&1; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends $PACKAGES; \
        rm -r /var/lib/apt/lists/*; \
    fi
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --home-dir /state coli \
    && install -d -o coli -g coli /models /shares /state
COPY --from=build /out/ /
ENV HF_HOME=/models/huggingface COLI_STATE_DIR=/state
USER 10001:10001
WORKDIR /state
EXPOSE 8000 9100 9100/udp
ENTRYPOINT ["coli"]
CMD ["serve", "--host", "0.0.0.0"]
