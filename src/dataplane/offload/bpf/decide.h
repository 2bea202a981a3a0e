// Decides, at the backend's answer to the client's first bytes, whether a flow is switched. It is only if the gateway owes nobody a byte,
// and the two ends can talk to each other as they have agreed to talk to the gateway.
#pragma once

#include "arrivals.h"

enum { TIMESTAMPS_LEN = 12, DEFAULT_MSS = 536 };

// What one of the gateway's sockets has agreed with its peer, beside what goes into a `struct side`.
struct terms {
    u32 has_timestamps, has_sack;
    // The largest segment that the peer was allowed, that fits the path to it, and that it has asked for.
    u32 sends, fits, mss;
    // The socket's own timestamp now, and how much it has sent that is unacknowledged.
    u32 clock, unacked;
};

INLINE struct bpf_sock *socket_of(struct __sk_buff *skb, struct tuple *tuple, bool is_v6)
{
    if (is_v6)
        return bpf_skc_lookup_tcp(skb, tuple, sizeof *tuple, BPF_F_CURRENT_NETNS, 0);
    be32 v4[3] = {tuple->remote[3], tuple->local[3], *(be32 *)&tuple->remote_port};
    return bpf_skc_lookup_tcp(skb, v4, sizeof v4, BPF_F_CURRENT_NETNS, 0);
}

INLINE enum state read_tcp_sock(struct tcp_sock *tcp, bool is_v6, struct side *side, struct terms *terms)
{
    if (!tcp || tcp->inet_conn.icsk_inet.sk.__sk_common.skc_state != TCP_ESTABLISHED)
        return EARLY_DATA;
    struct dst_entry *route = tcp->inet_conn.icsk_inet.sk.sk_dst_cache;
    // A redirected packet would leave without its encryption or its tunnel.
    if (!route || (HAS(route->xfrm) && route->xfrm) || (HAS(route->lwtstate) && route->lwtstate))
        return ROUTE;
    if (HAS(tcp->tcp_usec_ts) && BITS(tcp, tcp_usec_ts))
        return OPTIONS;
    side->ifindex = route->dev->ifindex;
    side->seq_base = tcp->copied_seq;
    side->ack_base = tcp->write_seq;
    side->own_scale = BITS(tcp, rx_opt.snd_wscale);
    side->gateway_scale = BITS(tcp, rx_opt.rcv_wscale);
    side->window = tcp->snd_wnd;
    side->timestamp = tcp->rx_opt.ts_recent;
    terms->has_timestamps = BITS(tcp, rx_opt.tstamp_ok);
    terms->has_sack = BITS(tcp, rx_opt.sack_ok) & 1;
    terms->sends = tcp->advmss + terms->has_timestamps * TIMESTAMPS_LEN;
    terms->fits = tcp->inet_conn.icsk_pmtu_cookie - (is_v6 ? 60 : 40);
    terms->mss = tcp->rx_opt.mss_clamp;
    terms->clock = bpf_ktime_get_ns() / 1000000 + tcp->tsoffset;
    terms->unacked = side->ack_base - tcp->snd_una;
    return tcp->rcv_nxt == side->seq_base ? DECIDING : EARLY_DATA;
}

// Gives `DECIDING`, or the reason to decline.
static __attribute__((noinline)) enum state read_socket(struct __sk_buff *skb, bool is_v6, struct side *side,
                                                        struct terms *terms)
{
    struct bpf_sock *socket = socket_of(skb, &side->tuple, is_v6);
    if (!socket)
        return UNANSWERED;
    enum state verdict = read_tcp_sock(bpf_skc_to_tcp_sock(socket), is_v6, side, terms);
    bpf_sk_release(socket);
    return verdict;
}

// Takes the side's arrival out of the map. The addition orders this after the listing of the client's tuple: a packet
// that passes the hook on another core is either seen here, or finds the flow and declines it.
static __attribute__((noinline)) bool take_arrival(const struct side *side, struct arrival *taken)
{
    struct arrival_key key = {side->tuple, side->ifindex};
    struct arrival *arrival = bpf_map_lookup_elem(&arrivals, &key);
    if (!arrival)
        return false;
    u32 end = __sync_fetch_and_add(&arrival->end, 0);
    *taken = *arrival;
    taken->end = end;
    bpf_map_delete_elem(&arrivals, &key);
    return true;
}

// `is_unacked` is set if the gateway's socket still waits for the acknowledgement in this packet.
INLINE enum state judge(struct __sk_buff *skb, struct packet *packet, const struct view *view, bool *is_unacked)
{
    struct side *backend = view->near, *client = view->far;
    struct terms with_backend = {}, with_client = {};
    struct arrival arrival;
    enum state verdict = read_socket(skb, packet->is_v6, backend, &with_backend);
    if (verdict != DECIDING)
        return verdict;
    // It is on a bridge's port, say, and will pass the hook again on the bridge.
    if (backend->ifindex != skb->ifindex)
        return ARMED;
    if (!take_arrival(backend, &arrival) || arrival.end != backend->seq_base)
        return UNSEEN;
    if (seq_of(packet) != backend->seq_base || ack_of(packet) != backend->ack_base ||
        ack_of(packet) - arrival.first_ack != view->flow->expected)
        return EARLY_DATA;
    // The socket has only the lower of this and the client's.
    with_backend.mss = arrival.mss ?: DEFAULT_MSS;

    verdict = read_socket(skb, packet->is_v6, client, &with_client);
    if (verdict != DECIDING)
        return verdict;
    u32 entry = view->entry ^ 1;
    if (bpf_map_update_elem(&tuples, &client->tuple, &entry, BPF_NOEXIST))
        return FULL;
    exchange(&client->is_listed, true);
    if (!take_arrival(client, &arrival) || arrival.ack != client->ack_base)
        return UNSEEN;
    if (arrival.end != client->seq_base || with_client.unacked)
        return EARLY_DATA;
    if (arrival.may_be_fragmented || may_be_fragmented(packet))
        return FRAGMENTS;
    if (with_client.has_timestamps != with_backend.has_timestamps || with_client.has_sack != with_backend.has_sack)
        return OPTIONS;
    // A window of less than one unit of the other end's scale would look closed for good.
    if (client->window >> backend->gateway_scale < 2 || backend->window >> client->gateway_scale < 2)
        return OPTIONS;
    if (with_client.sends > min(with_backend.fits, with_backend.mss) ||
        with_backend.sends > min(with_client.fits, with_client.mss))
        return MSS;

    // Each clock goes on from the last timestamp that the other end may have had from the gateway.
    struct option_edit found = read_options(&packet->tcp);
    backend->timestamp = found.timestamp;
    backend->clock_shift = with_client.clock - found.timestamp;
    client->clock_shift = found.echo - client->timestamp;
    client->heard_at = backend->heard_at = bpf_ktime_get_coarse_ns();
    *is_unacked = with_backend.unacked;
    return SWITCHED;
}

// For a packet of a flow that is yet to be switched. Says whether the socket is owed a copy of it.
INLINE bool decide(struct __sk_buff *skb, struct packet *packet, const struct view *view)
{
    struct flow *flow = view->flow;
    bool is_unacked = false;
    if (!packet->data_len && !(packet->tcp.flags & (FIN | RST)))
        return false;
    if (side_of(view) == BACKEND && (!packet->data_len || (packet->tcp.flags & (RST | ACK)) != ACK)) {
        decline(flow, UNANSWERED);
    } else if (side_of(view) == CLIENT || !swap_if(&flow->state, ARMED, DECIDING)) {
        decline(flow, EARLY_DATA);
    } else {
        enum state verdict = judge(skb, packet, view, &is_unacked);
        if (swap_if(&flow->state, DECIDING, verdict) && verdict == SWITCHED) {
            // The worker holds the hello until it hears of this.
            notify(view);
            return is_unacked;
        }
        unlist(view->far);
    }
    return false;
}
