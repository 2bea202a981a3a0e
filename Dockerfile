# A static binary in an empty image. Both bases can be replaced with --build-arg.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends clang
WORKDIR /src
COPY . .
# With an explicit target, the flag applies to the binary and not to build scripts.
RUN target="$(rustc --print host-tuple)" \
    && RUSTFLAGS='-C target-feature=+crt-static -C strip=symbols' \
       cargo build --profile dist --locked --package snigate --all-features --target "$target" \
    && install -D "target/$target/dist/snigate" /out/usr/local/bin/snigate \
    && install -d -m 1777 /out/tmp \
    && install -d /out/etc/snigate \
    && install -d -o 65532 -g 65532 /out/var/lib/snigate \
    && ln -s etc/snigate /out/config

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/ /
COPY --from=build --chown=65532:65532 /out/var/lib/ /var/lib/
# For reaching an ACME server.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 65532:65532
# The default `--config` is /config, the link to /etc/snigate. A variable would make `--kubernetes` read files.
WORKDIR /
ENV PATH=/usr/local/bin:/usr/bin:/bin STATE_DIRECTORY=/var/lib/snigate
EXPOSE 8443
ENTRYPOINT ["/usr/local/bin/snigate"]
CMD ["run"]
