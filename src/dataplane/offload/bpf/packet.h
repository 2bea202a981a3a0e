// Reads a packet's headers, and writes them back changed, with their checksums.
#pragma once

#include "flow.h"

enum { ETHERNET = 14, ETHER_IPV4 = 0x0800, ETHER_IPV6 = 0x86dd };
enum { HOP_BY_HOP = 0, ICMP = 1, TCP = 6, ICMPV6 = 58 };
enum { DONT_FRAGMENT = 0x4000, IS_FRAGMENT = 0x3fff, CONGESTED = 3, HOPS = 64 };
enum { FIN = 1, SYN = 2, RST = 4, PSH = 8, ACK = 16, URG = 32 };

struct ipv4 {
    u8 version_and_words, class;
    be16 len, id, fragment;
    u8 hops, protocol;
    be16 checksum;
    be32 source, destination;
};

struct ipv6 {
    be32 version_class_label;
    be16 payload_len;
    u8 protocol, hops;
    be32 source[4], destination[4];
};

union ip {
    struct ipv4 v4;
    struct ipv6 v6;
};

struct tcp {
    be16 source, destination;
    be32 seq, ack;
    u8 words, flags;
    be16 window, checksum, urgent;
    u8 options[40];
};

struct packet {
    union ip ip;
    struct tcp tcp;
    // Where the IP header ends, the length of the TCP header, and of what follows that.
    u32 transport_at, tcp_len, data_len;
    u8 protocol;
    bool is_v6;
};

INLINE u32 seq_of(const struct packet *packet) { return net32(packet->tcp.seq); }

INLINE u32 ack_of(const struct packet *packet) { return net32(packet->tcp.ack); }

// How many sequence numbers it takes.
INLINE u32 span_of(const struct packet *packet)
{
    return packet->data_len + (packet->tcp.flags & FIN) + (packet->tcp.flags & SYN) / SYN;
}

INLINE bool is_opening(const struct packet *packet) { return (packet->tcp.flags & (SYN | ACK)) == SYN; }

INLINE bool is_congested(const struct packet *packet)
{
    u32 class = packet->is_v6 ? net32(packet->ip.v6.version_class_label) >> 20 : packet->ip.v4.class;
    return (class & CONGESTED) == CONGESTED;
}

INLINE bool may_be_fragmented(const struct packet *packet)
{
    return !packet->is_v6 && !(packet->ip.v4.fragment & net16(DONT_FRAGMENT));
}

// Takes only a plain header: fragments, IP options and extension headers are the kernel's to read.
INLINE bool read_ip(struct __sk_buff *skb, struct packet *packet)
{
    u32 end;
    if (skb->vlan_present)
        return false;
    if (skb->protocol == net16(ETHER_IPV4)) {
        struct ipv4 *ip = &packet->ip.v4;
        if (bpf_skb_load_bytes(skb, ETHERNET, ip, sizeof *ip) || ip->version_and_words != 0x45 ||
            ip->fragment & net16(IS_FRAGMENT))
            return false;
        packet->protocol = ip->protocol;
        packet->transport_at = ETHERNET + sizeof *ip;
        // Segments that were merged to over 64 KiB have no length.
        end = ip->len ? ETHERNET + net16(ip->len) : skb->len;
    } else if (skb->protocol == net16(ETHER_IPV6)) {
        struct ipv6 *ip = &packet->ip.v6;
        // A mapped source would pass for an IPv4 peer.
        if (bpf_skb_load_bytes(skb, ETHERNET, ip, sizeof *ip) || !(ip->source[0] | ip->source[1]))
            return false;
        packet->is_v6 = true;
        packet->protocol = ip->protocol;
        packet->transport_at = ETHERNET + sizeof *ip;
        end = ip->payload_len ? packet->transport_at + net16(ip->payload_len) : skb->len;
        // Some kernels give those a header of eight bytes that holds the length.
        if (!ip->payload_len && ip->protocol == HOP_BY_HOP && skb->len > 0xffff) {
            bpf_skb_load_bytes(skb, packet->transport_at, &packet->protocol, 1);
            packet->transport_at += 8;
        }
    } else {
        return false;
    }
    packet->data_len = end - packet->transport_at;
    return packet->transport_at <= end && end <= skb->len;
}

INLINE bool read_tcp(struct __sk_buff *skb, struct packet *packet)
{
    const u32 fixed = offsetof(struct tcp, options);
    if (packet->protocol != TCP || bpf_skb_load_bytes(skb, packet->transport_at, &packet->tcp, fixed))
        return false;
    u64 len = packet->tcp.words >> 4 << 2;
    if (len < fixed || len > packet->data_len)
        return false;
    packet->tcp_len = len;
    packet->data_len -= len;
    return len == fixed || !bpf_skb_load_bytes(skb, packet->transport_at, &packet->tcp, len);
}

INLINE void copy_addresses(const union ip *ip, bool is_v6, be32 *source, be32 *destination)
{
    if (is_v6) {
        memcpy(source, ip->v6.source, 16);
        memcpy(destination, ip->v6.destination, 16);
    } else {
        source[0] = source[1] = destination[0] = destination[1] = 0;
        source[2] = destination[2] = net32(0xffff);
        source[3] = ip->v4.source;
        destination[3] = ip->v4.destination;
    }
}

INLINE struct tuple tuple_of_incoming(const struct packet *packet)
{
    struct tuple tuple = {.remote_port = packet->tcp.source, .local_port = packet->tcp.destination};
    copy_addresses(&packet->ip, packet->is_v6, tuple.remote, tuple.local);
    return tuple;
}

INLINE struct tuple tuple_of_outgoing(const union ip *ip, bool is_v6, be16 source, be16 destination)
{
    struct tuple tuple = {.remote_port = destination, .local_port = source};
    copy_addresses(ip, is_v6, tuple.local, tuple.remote);
    return tuple;
}

INLINE void set_addresses(union ip *ip, bool is_v6, const be32 *source, const be32 *destination)
{
    if (is_v6) {
        memcpy(ip->v6.source, source, 16);
        memcpy(ip->v6.destination, destination, 16);
        return;
    }
    ip->v4.source = source[3];
    ip->v4.destination = destination[3];
    ip->v4.checksum = 0;
    u32 sum = bpf_csum_diff(NULL, 0, &ip->v4, sizeof ip->v4, 0);
    sum = (sum & 0xffff) + (sum >> 16);
    ip->v4.checksum = ~(sum + (sum >> 16));
}

// Makes it a packet from the gateway to the remote end of `to`, whose class and hop limit are not the sender's.
// `checksum_at` is that of the checksum which covers the addresses, or zero.
INLINE bool readdress(struct __sk_buff *skb, const struct packet *packet, const struct tuple *to, u32 checksum_at)
{
    union ip ip = packet->ip;
    s64 change;
    long failed;
    if (packet->is_v6) {
        ip.v6.version_class_label &= net32(0xf00fffff);
        ip.v6.hops = HOPS;
        set_addresses(&ip, true, to->local, to->remote);
        change = bpf_csum_diff(packet->ip.v6.source, 32, ip.v6.source, 32, 0);
        failed = bpf_skb_store_bytes(skb, ETHERNET, &ip, sizeof ip.v6, BPF_F_RECOMPUTE_CSUM);
    } else {
        ip.v4.class = 0;
        ip.v4.hops = HOPS;
        set_addresses(&ip, false, to->local, to->remote);
        change = bpf_csum_diff(&packet->ip.v4.source, 8, &ip.v4.source, 8, 0);
        failed = bpf_skb_store_bytes(skb, ETHERNET, &ip, sizeof ip.v4, 0);
    }
    return !failed && !(checksum_at && bpf_l4_csum_replace(skb, checksum_at, 0, change, BPF_F_PSEUDO_HDR));
}

// Puts `tcp` in the place of the packet's own header, which is as long.
INLINE bool write_tcp(struct __sk_buff *skb, const struct packet *packet, const struct tcp *tcp)
{
    u64 len = SHARED(packet->tcp_len);
    if (len < offsetof(struct tcp, options) || len > sizeof *tcp)
        return false;
    s64 change = bpf_csum_diff(&packet->tcp, len, tcp, len, 0);
    return !bpf_skb_store_bytes(skb, packet->transport_at, tcp, len, 0) &&
           !bpf_l4_csum_replace(skb, packet->transport_at + offsetof(struct tcp, checksum), 0, change, 0);
}
