// Passes "fragmentation needed" and "packet too big" on to the end whose segment was too big.
#pragma once

#include "packet.h"

enum { UNREACHABLE = 3, FRAGMENTATION_NEEDED = 4, PACKET_TOO_BIG = 2 };

struct icmp {
    u8 type, code;
    be16 checksum;
    be32 mtu;
};

// The start of the packet that it is about. Every router quotes this much.
struct quote {
    union ip ip;
    struct {
        be16 source, destination;
        be32 seq;
    } tcp;
};

INLINE int forward_too_big(struct __sk_buff *skb, const struct packet *packet, const bool is_v6)
{
    const u32 ip_len = is_v6 ? sizeof(struct ipv6) : sizeof(struct ipv4);
    u32 quote_at = packet->transport_at + sizeof(struct icmp);
    u32 checksum_at = packet->transport_at + offsetof(struct icmp, checksum);
    struct icmp icmp;
    struct quote quote = {};
    if (bpf_skb_load_bytes(skb, packet->transport_at, &icmp, sizeof icmp) ||
        (is_v6 ? icmp.type != PACKET_TOO_BIG : icmp.type != UNREACHABLE || icmp.code != FRAGMENTATION_NEEDED) ||
        bpf_skb_load_bytes(skb, quote_at, &quote.ip, ip_len) ||
        (is_v6 ? quote.ip.v6.protocol != TCP : quote.ip.v4.protocol != TCP || quote.ip.v4.version_and_words != 0x45) ||
        bpf_skb_load_bytes(skb, quote_at + ip_len, &quote.tcp, sizeof quote.tcp))
        return TCX_NEXT;

    struct tuple tuple = tuple_of_outgoing(&quote.ip, is_v6, quote.tcp.source, quote.tcp.destination);
    struct view view;
    bool is_mapped = !(tuple.remote[0] | tuple.remote[1]);
    if (is_mapped == is_v6 || !find_flow(&tuple, &view) || SHARED(view.flow->state) != SWITCHED ||
        view.near->ifindex != skb->ifindex)
        return TCX_NEXT;
    const struct side *sender = view.far;
    u32 offset = net32(quote.tcp.seq) - view.near->ack_base;
    // It has to be about bytes that are under way.
    if (offset - (u32)sender->acked > (u32)(sender->sent - sender->acked))
        return TCX_DROP;

    struct quote original = quote;
    set_addresses(&original.ip, is_v6, sender->tuple.remote, sender->tuple.local);
    original.tcp.source = sender->tuple.remote_port;
    original.tcp.destination = sender->tuple.local_port;
    original.tcp.seq = net32(sender->seq_base + offset);
    s64 change = bpf_csum_diff(&quote, sizeof quote, &original, sizeof quote, 0);
    if (bpf_skb_store_bytes(skb, quote_at, &original.ip, ip_len, 0) ||
        bpf_skb_store_bytes(skb, quote_at + ip_len, &original.tcp, sizeof quote.tcp, 0) ||
        bpf_l4_csum_replace(skb, checksum_at, 0, change, 0) ||
        !readdress(skb, packet, &sender->tuple, is_v6 ? checksum_at : 0))
        return TCX_DROP;
    return bpf_redirect_neigh(sender->ifindex, NULL, 0, 0);
}
