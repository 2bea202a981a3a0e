// Forwards the short-header packets of a QUIC session. The gateway's sockets go on relaying, so any datagram that is
// in doubt is left to them, unchanged. `sys/quic_flow.rs` has the same structs.
#pragma once

#include "route.h"
#include "udp.h"

enum { LONG_FORM = 0x80 };
// The longest id, and the words that hold it after a short header's first byte.
enum { LONGEST_ID = 20, HEADER_WORDS = 3 };
enum { QUIC_IDS = 3 };
// Linux puts no more datagrams than this in one batch.
enum { LONGEST_BATCH = 128 };
// The gateway sets this bit of a count as it reads the count for the last time.
#define COUNT_CLOSED (1ULL << 63)

// One end of a session.
struct quic_side {
    // What has been forwarded from this end, and when the last of it was.
    u64 bytes, heard_at;
    // How the gateway's socket reaches this end. It is written once, with the interface last.
    struct route route;
    // The interface that this end's datagrams come in by.
    u32 arrives_by;
    // The gateway clears this and sends an empty datagram, to learn whether the route still holds.
    u32 is_probed;
    struct tuple tuple;
};

// A flow is `QUIC_SHARED` once its client's address has a second session.
enum quic_state { QUIC_OPEN, QUIC_REROUTED, QUIC_SHARED };

struct quic_flow {
    u32 state;
    struct quic_side sides[2];
};

// What the gateway has said of one end's datagrams. It changes an entry by replacing it, and a program may then read
// another's bytes here. So nothing in it says where a datagram goes.
struct quic_entry {
    // The cookie of the gateway's socket for this end.
    u64 socket;
    // A datagram has to begin as one of these does: with a zero for the form of its header, and then an id.
    u64 headers[QUIC_IDS][HEADER_WORDS];
    u32 slot;
    u16 side, id_len;
};

// The gateway sets the sizes of both maps.
struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(map_flags, BPF_F_MMAPABLE);
    NUMBER(max_entries, 1);
    TYPE(key, u32);
    TYPE(value, struct quic_flow);
} quic_flows SECTION(".maps");

struct {
    NUMBER(type, MAP_HASH);
    NUMBER(map_flags, BPF_F_NO_PREALLOC);
    NUMBER(max_entries, 2);
    TYPE(key, struct tuple);
    TYPE(value, struct quic_entry);
} quic_tuples SECTION(".maps");

// A flow, seen from the end that a datagram comes from or goes to.
struct quic_view {
    const struct quic_entry *entry;
    struct quic_flow *flow;
    struct quic_side *near, *far;
};

INLINE bool find_quic_flow(const struct tuple *tuple, struct quic_view *view)
{
    view->entry = bpf_map_lookup_elem(&quic_tuples, tuple);
    if (!view->entry)
        return false;
    u32 slot = view->entry->slot;
    view->flow = bpf_map_lookup_elem(&quic_flows, &slot);
    if (!view->flow)
        return false;
    u32 side = SHARED(view->entry->side);
    view->near = &view->flow->sides[side & 1];
    view->far = &view->flow->sides[~side & 1];
    return is_same_tuple(&view->near->tuple, tuple);
}

// Whether the programs have seen this end's datagrams go out and come in by one interface, as its socket knows them.
// They haven't behind NAT or IPsec, or where the way back is another.
INLINE bool is_seen(const struct quic_side *side)
{
    u32 ifindex = SHARED(side->route.ifindex);
    return ifindex && ifindex == SHARED(side->arrives_by);
}

// A datagram passes a bridge's port before the bridge, so the last interface counts, until it is the route's.
INLINE void note_arrival(struct quic_side *side, u32 ifindex)
{
    if (!is_seen(side))
        side->arrives_by = ifindex;
}

// Whether every datagram of the batch has a short header with one of the session's ids. Another id may be that of a
// client to whom a NAT has given this address, or a new one of this session, which the gateway has to learn.
static __attribute__((noinline)) bool has_known_headers(struct __sk_buff *skb, const struct packet *packet,
                                                        const struct quic_entry *entry)
{
    u64 header[HEADER_WORDS] = {};
    u32 at = payload_at(packet);
    u32 end = at + payload_len(packet);
    u32 size = skb->gso_size ?: payload_len(packet);
    for (int count = 0; count < LONGEST_BATCH; count++) {
        // The verifier of Linux 6.6 can tell that a length isn't zero only if it is a sum like the one below.
        u64 id_len = SHARED(entry->id_len);
        if (min(size, end - at) <= entry->id_len || id_len > LONGEST_ID ||
            bpf_skb_load_bytes(skb, at, header, 1 + id_len))
            return false;
        *(u8 *)header &= LONG_FORM;
        bool is_known = false;
        for (int id = 0; id < QUIC_IDS && !is_known; id++) {
            const u64 *known = entry->headers[id];
            is_known = !((header[0] ^ known[0]) | (header[1] ^ known[1]) | (header[2] ^ known[2]));
        }
        at += size;
        if (!is_known || at >= end)
            return is_known;
    }
    return false;
}

static __attribute__((noinline)) int forward_quic(struct __sk_buff *skb, const struct packet *packet)
{
    struct udp udp;
    struct quic_view view;
    if (!read_udp(skb, packet, &udp))
        return TCX_NEXT;
    struct tuple tuple = {.remote_port = udp.source, .local_port = udp.destination};
    copy_addresses(&packet->ip, packet->is_v6, tuple.remote, tuple.local);
    if (!find_quic_flow(&tuple, &view) || SHARED(view.flow->state) != QUIC_OPEN)
        return TCX_NEXT;
    note_arrival(view.near, skb->ifindex);
    if (SHARED(view.near->route.ifindex) != skb->ifindex || !is_seen(view.far) || !is_sound(packet, &udp) ||
        !fits(skb, packet, view.far->route.ifindex) || !has_known_headers(skb, packet, view.entry))
        return TCX_NEXT;
    // One step counts the datagram and tests that the flow is open, so the gateway's last reading misses nothing.
    if (__sync_fetch_and_add(&view.near->bytes, payload_len(packet)) & COUNT_CLOSED)
        return TCX_NEXT;
    view.near->heard_at = bpf_ktime_get_ns();
    if (!readdress_udp(skb, packet, &udp, &view.far->tuple))
        return TCX_DROP;
    return bpf_redirect_neigh(view.far->route.ifindex, &view.far->route.hop, sizeof(struct next_hop), 0);
}

// Learns the way to an end from what the gateway's socket sends it.
static __attribute__((noinline)) int watch_quic(struct __sk_buff *skb, const struct packet *packet)
{
    struct udp udp;
    struct quic_view view;
    if (!read_udp(skb, packet, &udp))
        return TCX_NEXT;
    struct tuple tuple = tuple_of_outgoing(&packet->ip, packet->is_v6, udp.source, udp.destination);
    // NAT may have given the tuple to another socket's datagram.
    if (!find_quic_flow(&tuple, &view) || bpf_get_socket_cookie(skb) != view.entry->socket)
        return TCX_NEXT;
    // The relay passes on no empty datagram.
    bool is_probe = !payload_len(packet);
    u8 first = LONG_FORM;
    struct route route = {};
    if (read_route(skb, packet, &route)) {
        if (!SHARED(view.near->route.ifindex)) {
            // Once a short header has left, so has the end of the handshake, which no forwarded packet then overtakes.
            if (!is_probe && !bpf_skb_load_bytes(skb, payload_at(packet), &first, 1) && !(first & LONG_FORM)) {
                view.near->route.hop = route.hop;
                exchange(&view.near->route.ifindex, route.ifindex);
            }
        } else if (!is_same_route(&view.near->route, &route)) {
            swap_if(&view.flow->state, QUIC_OPEN, QUIC_REROUTED);
        } else if (is_probe) {
            view.near->is_probed = true;
        }
    }
    // A probe goes to no interface. If it were dropped, the host would count it as a send that failed.
    return is_probe ? bpf_redirect(0, 0) : TCX_NEXT;
}
