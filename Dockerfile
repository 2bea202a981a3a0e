# A static binary in an empty image. Both bases can be replaced with --build-arg.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# With an explicit target, the flag applies to the binary and not to build scripts.
RUN target="$(rustc --print host-tuple)" \
    && RUSTFLAGS='-C target-feature=+crt-static -C strip=symbols' \
       cargo build --release --locked --package snigate --target "$target" \
    && install -D "target/$target/release/snigate" /out/usr/local/bin/snigate \
    && install -d -m 1777 /out/tmp \
    && install -d /out/etc/snigate

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/ /
USER 65532:65532
ENV PATH=/usr/local/bin:/usr/bin:/bin SNIGATE_CONFIG=/etc/snigate
EXPOSE 8443
ENTRYPOINT ["/usr/local/bin/snigate"]
CMD ["run"]
