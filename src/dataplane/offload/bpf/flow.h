// What the programs share with the gateway. `sys/flow.rs` has the same structs.
#pragma once

#include "kernel.h"

// One of the gateway's TCP connections. An IPv4 address is mapped into IPv6.
struct tuple {
    be32 remote[4], local[4];
    be16 remote_port, local_port;
};

enum { CLIENT, BACKEND };

// One end of a flow. Offsets count the bytes that it has sent since the switch, and its FIN as one more.
struct side {
    struct tuple tuple;
    // Whoever clears this takes the tuple out of `tuples`, so nobody removes a later connection's entry.
    u32 is_listed;

    // Fixed at the switch.
    u32 ifindex;
    // The number of its next byte, and of the next byte to it.
    u32 seq_base, ack_base;
    // Takes its timestamps onto the clock that the other end knows.
    u32 clock_shift;
    // The window scale that it uses, and the one that it expects.
    u8 own_scale, gateway_scale;

    // The length of a packet that it sends again and again, until the gateway has looked into that.
    u16 stuck_len;
    // Where the segment ended that it last sent again in vain.
    u32 resent;

    // As it last said them; the window in bytes.
    u32 window, timestamp;
    u64 sent, acked;
    // The offset just past its FIN, or zero.
    u64 fin;
    // How far its last segment said it has got, beyond the window or without data. That counts only
    // once the other end acknowledges it.
    u64 claimed;
    u64 heard_at;
};

// A flow is `ENDED` by its two ends, and `CUT` by the gateway. Any later value says why it is left to the relay.
enum state {
    FREE, ARMED, DECIDING, SWITCHED, ENDED, CUT,
    UNSEEN, EARLY_DATA, UNANSWERED, OPTIONS, MSS, FRAGMENTS, ROUTE, FULL
};

struct flow {
    u32 state;
    // How many bytes the gateway sends to the backend, all of which have to be acknowledged.
    u32 expected;
    // A side's number plus one, or zero for neither.
    u32 first_to_close, first_to_break;
    // When a byte last passed.
    u64 moved_at;
    // Whether the flow is in `notices`.
    u32 is_noticed;
    // A reset has passed that an end may or may not have taken. The gateway clears this, and probes both ends.
    u32 is_doubted;
    struct side sides[2];
};

// The gateway sets the sizes of the first three.
struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(map_flags, BPF_F_MMAPABLE);
    NUMBER(max_entries, 1);
    TYPE(key, u32);
    TYPE(value, struct flow);
} flows SECTION(".maps");

// The value is twice the flow's index, plus the side.
struct {
    NUMBER(type, MAP_HASH);
    NUMBER(map_flags, BPF_F_NO_PREALLOC);
    NUMBER(max_entries, 2);
    TYPE(key, struct tuple);
    TYPE(value, u32);
} tuples SECTION(".maps");

// The indexes of flows that the gateway has to look at. A flow is in it once at most, so there is room for all.
struct {
    NUMBER(type, MAP_RINGBUF);
    NUMBER(max_entries, 1);
} notices SECTION(".maps");

// The TCP options that a socket's SYN must not offer, as a bit for each kind.
struct {
    NUMBER(type, MAP_SK_STORAGE);
    NUMBER(map_flags, BPF_F_NO_PREALLOC);
    TYPE(key, int);
    TYPE(value, u32);
} withheld SECTION(".maps");

// A flow, seen from the side that a packet belongs to.
struct view {
    struct flow *flow;
    struct side *near, *far;
    u32 entry;
};

INLINE u32 side_of(const struct view *view) { return view->entry & 1; }

// The kernel may give a removed entry's memory to another while a program still reads it. So whatever an entry leads to
// is checked against the tuple that was looked up.
INLINE bool is_same_tuple(const struct tuple *one, const struct tuple *other)
{
    u32 difference = (one->remote_port ^ other->remote_port) | (one->local_port ^ other->local_port);
    for (int word = 0; word < 4; word++)
        difference |= (one->remote[word] ^ other->remote[word]) | (one->local[word] ^ other->local[word]);
    return !difference;
}

INLINE bool find_flow(const struct tuple *tuple, struct view *view)
{
    u32 *entry = bpf_map_lookup_elem(&tuples, tuple);
    if (!entry)
        return false;
    view->entry = *entry;
    u32 index = view->entry >> 1;
    view->flow = bpf_map_lookup_elem(&flows, &index);
    if (!view->flow)
        return false;
    view->near = &view->flow->sides[view->entry & 1];
    view->far = &view->flow->sides[~view->entry & 1];
    return SHARED(view->near->is_listed) && is_same_tuple(&view->near->tuple, tuple);
}

INLINE void unlist(struct side *side)
{
    if (exchange(&side->is_listed, 0))
        bpf_map_delete_elem(&tuples, &side->tuple);
}

INLINE void notify(const struct view *view)
{
    u32 index = view->entry >> 1;
    if (!exchange(&view->flow->is_noticed, true) && bpf_ringbuf_output(&notices, &index, sizeof index, 0))
        view->flow->is_noticed = false;
}

INLINE bool is_over(u32 state) { return state == ENDED || state == CUT; }

INLINE bool is_switched(u32 state) { return state == SWITCHED || is_over(state); }

// It has no effect once the flow has been switched or declined.
INLINE void decline(struct flow *flow, enum state reason)
{
    if (!swap_if(&flow->state, ARMED, reason))
        swap_if(&flow->state, DECIDING, reason);
}
