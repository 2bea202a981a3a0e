// The gateway's two sockets stay open under a switched flow, with the numbers that they had at the switch. They keep
// its ports taken, wake its worker at the end, and reset both ends if the process is killed.
#pragma once

#include "options.h"

// In a packet's `tc_index`.
enum { COPY_FOR_SOCKET = 0x5347, MADE_BY_GATEWAY };

// Rounds down. A sender that went beyond the window would have even its acknowledgements ignored.
INLINE be16 scaled_window(u32 bytes, u32 scale) { return net16(min(bytes >> scale, 0xffff)); }

// Has the packet come to the hook once more, for `deliver_copy`.
INLINE void send_copy(struct __sk_buff *skb)
{
    u32 own = skb->tc_index;
    skb->tc_index = COPY_FOR_SOCKET;
    bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
    skb->tc_index = own;
}

// At the end the copy becomes a reset. Before, it acknowledges the first flight, with data that looks old.
INLINE int deliver_copy(struct __sk_buff *skb, const struct packet *packet, const struct view *view, bool has_ended)
{
    struct tcp tcp = packet->tcp;
    struct option_edit edit = {.keep = 0};
    skb->tc_index = 0;
    tcp.flags = has_ended ? RST | ACK : ACK;
    tcp.seq = net32(view->near->seq_base - (has_ended ? 0 : packet->data_len));
    tcp.ack = net32(view->near->ack_base);
    return edit_options(&tcp, &edit) && write_tcp(skb, packet, &tcp) ? TCX_NEXT : TCX_DROP;
}

// Brings a socket's reset or acknowledgement up to date, as if the other end had sent it.
INLINE int restate(struct __sk_buff *skb, struct packet *packet, const struct view *view, bool has_ended)
{
    const struct side *to = view->near, *from = view->far;
    // A probe is one number behind. It is meant for the host's firewall, which has seen it by now.
    u32 behind = to->ack_base - seq_of(packet);
    if (has_ended || span_of(packet) || behind == 1)
        return TCX_DROP;
    // During an upgrade, the old process's program has been here first.
    if (behind)
        return TCX_NEXT;
    struct option_edit found = read_options(&packet->tcp);
    struct option_edit edit = {
        .keep = ONLY(OPTION_TIMESTAMPS),
        .timestamp_shift = from->timestamp + from->clock_shift - found.timestamp,
        .echo_shift = to->timestamp - found.echo,
    };
    struct tcp tcp = packet->tcp;
    tcp.flags &= RST | ACK;
    tcp.seq = net32(to->ack_base + (u32)from->sent);
    tcp.ack = net32(to->seq_base + (u32)to->acked);
    tcp.window = scaled_window(from->window, to->gateway_scale);
    return edit_options(&tcp, &edit) && write_tcp(skb, packet, &tcp) ? TCX_NEXT : TCX_DROP;
}

// Linux can't be told to leave timestamps or SACK out of one connection, so they are taken out of its SYN.
INLINE int withhold_options(struct __sk_buff *skb, const struct packet *packet)
{
    struct bpf_sock *socket = skb->sk;
    socket = socket ? bpf_sk_fullsock(socket) : NULL;
    u32 *kinds = socket ? bpf_sk_storage_get(&withheld, socket, NULL, 0) : NULL;
    if (!kinds)
        return TCX_NEXT;
    struct tcp tcp = packet->tcp;
    struct option_edit edit = {.keep = ~*kinds};
    return edit_options(&tcp, &edit) && write_tcp(skb, packet, &tcp) ? TCX_NEXT : TCX_DROP;
}
