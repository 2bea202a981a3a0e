// Reads a UDP header, and makes of a datagram the one that the gateway's socket would have sent for it.
#pragma once

#include "packet.h"

enum { UDP = 17, ECN_BITS = 3 };

struct udp {
    be16 source, destination, len, checksum;
};

INLINE u32 payload_at(const struct packet *packet) { return packet->transport_at + sizeof(struct udp); }

// For a batch, this is the length of all its datagrams together.
INLINE u32 payload_len(const struct packet *packet) { return packet->data_len - sizeof(struct udp); }

INLINE bool read_udp(struct __sk_buff *skb, const struct packet *packet, struct udp *udp)
{
    return packet->data_len >= sizeof *udp && !bpf_skb_load_bytes(skb, packet->transport_at, udp, sizeof *udp) &&
           net16(udp->len) == packet->data_len;
}

// Whether the headers have no fault that rewriting them would hide. A wrong UDP checksum stays wrong.
INLINE bool is_sound(const struct packet *packet, const struct udp *udp)
{
    if (packet->is_v6)
        return udp->checksum;
    u32 sum = bpf_csum_diff(NULL, 0, &packet->ip.v4, sizeof packet->ip.v4, 0);
    return (sum & 0xffff) + (sum >> 16) == 0xffff;
}

// The gateway's sockets never fragment, and go by the interface's MTU alone.
INLINE bool fits(struct __sk_buff *skb, const struct packet *packet, u32 ifindex)
{
    u32 len = (skb->gso_size ? min(payload_at(packet) + skb->gso_size, skb->len) : skb->len) - ETHERNET;
    // The helper's own verdict passes every batch, so only the MTU that it gives is used.
    u32 mtu = 0;
    return bpf_check_mtu(skb, ifindex, &mtu, 0, 0) >= 0 && len <= mtu;
}

// Of the sender's class only the ECN bits are kept. An IPv4 datagram without a checksum stays without.
INLINE bool readdress_udp(struct __sk_buff *skb, const struct packet *packet, const struct udp *udp,
                          const struct tuple *to)
{
    union ip ip = packet->ip;
    s64 change;
    long failed;
    if (packet->is_v6) {
        ip.v6.version_class_label &= net32(0xf00fffff | ECN_BITS << 20);
        ip.v6.hops = HOPS;
        set_addresses(&ip, true, to->local, to->remote);
        change = bpf_csum_diff(packet->ip.v6.source, 32, ip.v6.source, 32, 0);
        failed = bpf_skb_store_bytes(skb, ETHERNET, &ip, sizeof ip.v6, BPF_F_RECOMPUTE_CSUM);
    } else {
        ip.v4.class &= ECN_BITS;
        ip.v4.fragment = net16(DONT_FRAGMENT);
        ip.v4.hops = HOPS;
        set_addresses(&ip, false, to->local, to->remote);
        change = bpf_csum_diff(&packet->ip.v4.source, 8, &ip.v4.source, 8, 0);
        failed = bpf_skb_store_bytes(skb, ETHERNET, &ip, sizeof ip.v4, 0);
    }
    // A checksum that the device is yet to finish covers the addresses and not the ports, so they are told apart.
    u32 checksum_at = packet->transport_at + offsetof(struct udp, checksum);
    be32 old_ports, new_ports;
    be16 ports[2] = {to->local_port, to->remote_port};
    memcpy(&old_ports, udp, sizeof old_ports);
    memcpy(&new_ports, ports, sizeof new_ports);
    return !failed && !bpf_skb_store_bytes(skb, packet->transport_at, &new_ports, sizeof new_ports, 0) &&
           !bpf_l4_csum_replace(skb, checksum_at, 0, change, BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0) &&
           !bpf_l4_csum_replace(skb, checksum_at, old_ports, new_ports, sizeof new_ports | BPF_F_MARK_MANGLED_0);
}
