// What the hook has seen of each new connection. A flow is switched only if that agrees with what its sockets know,
// which it doesn't behind NAT or a SYN proxy, or where packets come by another interface.
#pragma once

#include "options.h"

struct arrival_key {
    struct tuple tuple;
    u32 ifindex;
};

struct arrival {
    // The next number that the peer will send, and what it last acknowledged.
    u32 end, ack;
    // From its SYN.
    u32 first_ack, mss;
    u32 may_be_fragmented;
};

struct {
    NUMBER(type, MAP_LRU_HASH);
    NUMBER(max_entries, 65536);
    TYPE(key, struct arrival_key);
    TYPE(value, struct arrival);
} arrivals SECTION(".maps");

INLINE void note_syn(const struct arrival_key *key, struct packet *packet)
{
    struct arrival arrival = {
        .end = seq_of(packet) + span_of(packet),
        .first_ack = ack_of(packet),
        .mss = read_options(&packet->tcp).mss,
    };
    bpf_map_update_elem(&arrivals, key, &arrival, BPF_ANY);
}

// Says whether it has noted new bytes. The exchange orders that before whatever is read next.
INLINE bool note_segment(const struct arrival_key *key, const struct packet *packet)
{
    struct arrival *arrival = bpf_map_lookup_elem(&arrivals, key);
    if (!arrival)
        return false;
    u32 end = seq_of(packet) + span_of(packet);
    arrival->ack = ack_of(packet);
    if (!span_of(packet) || (s32)(end - arrival->end) <= 0)
        return false;
    arrival->may_be_fragmented |= may_be_fragmented(packet);
    exchange(&arrival->end, end);
    return true;
}
