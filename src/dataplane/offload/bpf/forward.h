// Rewrites a segment from one end of a flow into the segment that the other end expects from the gateway.
#pragma once

#include "sockets.h"
#include "track.h"

INLINE int forward(struct __sk_buff *skb, const struct packet *packet, const struct view *view)
{
    const struct side *near = view->near, *far = view->far;
    u32 ack_shift = far->seq_base - near->ack_base;
    struct option_edit edit = {
        .keep = ONLY(OPTION_TIMESTAMPS) | ONLY(OPTION_SACK),
        .timestamp_shift = near->clock_shift,
        .echo_shift = -far->clock_shift,
        .sack_shift = ack_shift,
    };
    struct tcp tcp = packet->tcp;
    // The two ends may not have agreed on ECN alike, so none passes, and a mark of congestion becomes a loss.
    if (!edit_options(&tcp, &edit) || (is_congested(packet) && packet->data_len))
        return TCX_DROP;
    if (track(skb, packet, view, edit.timestamp)) {
        // The copy is the quickest way to the worker, and closes the firewall's entry. If that entry is gone, the
        // firewall may drop the copy.
        notify(view);
        send_copy(skb);
    }

    tcp.words &= 0xf0;
    tcp.flags &= FIN | RST | PSH | ACK | URG;
    tcp.source = far->tuple.local_port;
    tcp.destination = far->tuple.remote_port;
    tcp.seq = net32(seq_of(packet) - near->seq_base + far->ack_base);
    tcp.ack = tcp.flags & ACK ? net32(ack_of(packet) + ack_shift) : 0;
    tcp.window = scaled_window(net16(tcp.window) << near->own_scale, far->gateway_scale);
    if (!write_tcp(skb, packet, &tcp) ||
        !readdress(skb, packet, &far->tuple, packet->transport_at + offsetof(struct tcp, checksum)))
        return TCX_DROP;
    return bpf_redirect_neigh(far->ifindex, NULL, 0, 0);
}

// An end that speaks after a cut has missed its reset, or found it inexact. It gets another, at the number that it expects.
INLINE int refuse(const struct packet *packet, const struct view *view)
{
    if ((packet->tcp.flags & (RST | ACK)) == ACK) {
        view->far->acked = offset_of(ack_of(packet), view->near->ack_base, view->far->sent);
        notify(view);
    }
    return TCX_DROP;
}
