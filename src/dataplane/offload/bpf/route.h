// Reads the route that the kernel has chosen for a packet of this machine's own.
#pragma once

#include "packet.h"

enum { AF_INET = 2, AF_INET6 = 10, RTF_GATEWAY = 2 };
// The lowest bit of a packet's pointer to its route says whether the packet holds a reference.
enum { DST_NOREF = 1 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sk_buff {
    unsigned long _skb_refdst;
};
struct rtable {
    u8 rt_gw_family;
    be32 rt_gw4;
};
struct in6_addr {
    be32 words[4];
};
struct rt6_info {
    struct in6_addr rt6i_gateway;
    u32 rt6i_flags;
};
#pragma clang attribute pop

// Fills `to` from a member of the kernel's struct at `base`, or with zeros if that can't be read.
#define READ(to, type, base, member) \
    bpf_probe_read_kernel(&(to), sizeof(to), (void *)(base) + FIELD(((struct type *)0)->member, FIELD_OFFSET))

// This is `struct bpf_redir_neigh`. An IPv4 address takes the first word.
struct next_hop {
    u32 family;
    be32 address[4];
};

struct route {
    u32 ifindex;
    struct next_hop hop;
};

INLINE void read_ipv4_hop(void *dst, const struct ipv4 *ip, struct next_hop *hop)
{
    u8 family;
    READ(family, rtable, dst, rt_gw_family);
    hop->family = family ?: AF_INET;
    // A router's IPv6 address begins where its IPv4 address would.
    if (family == AF_INET6)
        READ(hop->address, rtable, dst, rt_gw4);
    else if (family == AF_INET)
        READ(hop->address[0], rtable, dst, rt_gw4);
    else
        hop->address[0] = ip->destination;
}

INLINE void read_ipv6_hop(void *dst, const struct ipv6 *ip, struct next_hop *hop)
{
    u32 flags;
    READ(flags, rt6_info, dst, rt6i_flags);
    hop->family = AF_INET6;
    if (flags & RTF_GATEWAY)
        READ(hop->address, rt6_info, dst, rt6i_gateway);
    else
        memcpy(hop->address, ip->destination, sizeof hop->address);
}

// Fills a zeroed `route`. It fails unless the route leads straight out of this interface: a redirected packet would go
// without the route's encryption or tunnel, and a bridge's port or a bond's member has no neighbours of its own.
INLINE bool read_route(struct __sk_buff *skb, const struct packet *packet, struct route *route)
{
    u64 reference;
    void *device, *xfrm = NULL, *tunnel = NULL;
    READ(reference, sk_buff, skb, _skb_refdst);
    void *dst = (void *)(reference & ~(u64)DST_NOREF);
    READ(device, dst_entry, dst, dev);
    READ(route->ifindex, net_device, device, ifindex);
    if (HAS(((struct dst_entry *)0)->xfrm))
        READ(xfrm, dst_entry, dst, xfrm);
    if (HAS(((struct dst_entry *)0)->lwtstate))
        READ(tunnel, dst_entry, dst, lwtstate);
    if (route->ifindex != skb->ifindex || xfrm || tunnel)
        return false;
    if (!packet->is_v6)
        read_ipv4_hop(dst, &packet->ip.v4, &route->hop);
    else if (HAS(((struct rt6_info *)0)->rt6i_flags))
        read_ipv6_hop(dst, &packet->ip.v6, &route->hop);
    return route->hop.family;
}

INLINE bool is_same_route(const struct route *one, const struct route *other)
{
    u32 difference = (one->ifindex ^ other->ifindex) | (one->hop.family ^ other->hop.family);
    for (int word = 0; word < 4; word++)
        difference |= one->hop.address[word] ^ other->hop.address[word];
    return !difference;
}
