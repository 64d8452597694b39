# Build from the repository's root: `make image`. Both stages run on the
# builder's own architecture, so a cross build needs no emulator.
ARG GO_IMAGE=golang:1.26
ARG DEBIAN_IMAGE=debian:bookworm-slim

FROM --platform=$BUILDPLATFORM ${DEBIAN_IMAGE} AS legacy
ARG TARGETARCH
COPY deploy/legacy-root.sh /
RUN sh /legacy-root.sh "$TARGETARCH" /out

FROM --platform=$BUILDPLATFORM ${GO_IMAGE} AS build
ARG TARGETARCH
ARG LDFLAGS="-s -w"
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOARCH="$TARGETARCH" go build -trimpath -ldflags "$LDFLAGS" -o /proxyhealth_exporter .

FROM scratch
ARG VERSION=dev
LABEL org.opencontainers.image.title="proxyhealth_exporter" \
      org.opencontainers.image.description="Compares a node's Service rules with the Kubernetes API, for each IP family" \
      org.opencontainers.image.version="$VERSION"
COPY --from=legacy /out/ /
COPY --from=build /proxyhealth_exporter /proxyhealth_exporter
ENV PATH=/usr/sbin
# Added capabilities take effect only for root, and only root can read
# /proc/net/ip_tables_names.
USER 0
EXPOSE 19249
ENTRYPOINT ["/proxyhealth_exporter"]
