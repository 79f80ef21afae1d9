# The agent alone. Open vSwitch runs outside the container.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
# The compiler is for the libraries that have no wheel, such as ovs with its JSON parser.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
WORKDIR /src
COPY . .
# A pip constraints file: a URL, or a path from the top of the build context.
ARG CONSTRAINTS=
RUN python3 -m venv /opt/dpagent \
    && /opt/dpagent/bin/pip install --no-cache-dir ${CONSTRAINTS:+--constraint "$CONSTRAINTS"} ".[neutron]"

FROM ${BASE}
# openvswitch-common is for ovs-ofctl.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        busybox conntrackd dnsmasq-base iproute2 iptables keepalived libacl1 nftables openvswitch-common \
        python3 radvd tcpdump util-linux \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/dpagent /opt/dpagent
ENV PATH=/opt/dpagent/bin:$PATH
ENTRYPOINT ["dpagent"]
CMD ["run"]
