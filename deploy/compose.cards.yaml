# How the image is built, and what a container needs to use a GPU. The other Compose files extend
# the entry that COLI_CARD names.

services:
  none:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      # docker-compose 1 passes an unset argument as empty, so the Dockerfile's defaults are repeated.
      args:
        BUILDER_IMAGE: ${BUILDER_IMAGE:-rust:1-bookworm}
        RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:bookworm-slim}
        PREBUILT: ${PREBUILT:-}

  # AMD and Intel, through Mesa's drivers in the image.
  mesa:
    extends: {service: none}
    build:
      args:
        PACKAGES: libvulkan1 mesa-vulkan-drivers
    devices: ["/dev/dri:/dev/dri"]
    # The number of the host's group that owns /dev/dri/renderD128.
    group_add: ["${COLI_RENDER_GROUP:-video}"]

  # NVIDIA's Container Toolkit mounts the host's driver, which needs EGL and X11's libraries.
  nvidia:
    extends: {service: none}
    build:
      args:
        PACKAGES: libvulkan1 libegl1 libxext6
    environment:
      NVIDIA_DRIVER_CAPABILITIES: compute,graphics,utility
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, graphics, utility]}
