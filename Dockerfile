# An image of tierctl. It holds no CUDA: NVIDIA's container runtime mounts the host's driver.

FROM golang:1.26-trixie AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION
RUN CGO_ENABLED=1 go build -trimpath -ldflags "-s -w -X main.version=${VERSION}" -o /out/ ./cmd/tierctl \
	&& mkdir /out/empty

# The driver is opened with dlopen, which needs glibc. This base has that, and CA certificates.
FROM gcr.io/distroless/base-debian13:nonroot
COPY --from=build /out/tierctl /usr/local/bin/tierctl
COPY --from=build --chown=65532:65532 /out/empty /var/cache/tierstore
COPY --from=build --chown=65532:65532 /out/empty /run/tierstore
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
	TIERSTORE_CACHE_DIR=/var/cache/tierstore \
	TIERSTORE_SOCKET=/run/tierstore/control.sock
USER 65532:65532
EXPOSE 9464
ENTRYPOINT ["/usr/local/bin/tierctl"]
CMD ["serve", "--metrics=:9464"]
