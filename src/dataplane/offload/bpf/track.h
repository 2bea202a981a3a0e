// Follows both streams of a switched flow, to count their bytes and to find their end. Only the endpoints judge what
// is delivered. Here, a segment with numbers that they wouldn't accept must merely change nothing.
#pragma once

#include "packet.h"

// A sender may still be using the window that the gateway's socket offered.
enum { WINDOW_SLACK = 1 << 16 };

// The offset nearest to `sent` that has this sequence number.
INLINE s64 offset_of(u32 number, u32 base, u64 sent) { return sent + (s32)(number - base - (u32)sent); }

INLINE void raise_to(u64 *place, u64 value)
{
    for (u32 try = 0; try < 3; try++) {
        u64 seen = SHARED(*place);
        if (seen >= value || swap_if(place, seen, value))
            return;
    }
}

// A redirected packet that is too big for the gateway's own link or route vanishes without a word. So the gateway
// hears of a segment that is sent for the third time while the other end waits for it.
INLINE void track_resending(struct __sk_buff *skb, const struct packet *packet, const struct view *view, s64 end)
{
    struct side *near = view->near;
    s64 acked = near->acked;
    if (end <= acked || end - span_of(packet) > acked)
        return;
    if (near->resent == (u32)end) {
        u32 headers_len = packet->transport_at - ETHERNET + packet->tcp_len;
        near->stuck_len = min(headers_len + min(packet->data_len, skb->gso_size ?: 0xffff), 0xffff);
        notify(view);
    }
    near->resent = end;
}

INLINE void track_data(struct __sk_buff *skb, const struct packet *packet, const struct view *view, u64 now)
{
    struct side *near = view->near;
    s64 sent = near->sent, end = offset_of(seq_of(packet), near->seq_base, sent) + span_of(packet);
    bool is_in_window = end <= (s64)(near->acked + view->far->window + WINDOW_SLACK);
    if (!span_of(packet)) {
        // This is how an idle flow catches up, if an upgrade has lost the count of its last bytes.
        if (end > sent)
            near->claimed = end;
        return;
    }
    if (end <= sent)
        track_resending(skb, packet, view, end);
    if (end < sent || end <= 0)
        return;
    if (packet->tcp.flags & FIN && (is_in_window || !near->fin)) {
        near->fin = end;
        swap_if(&view->flow->first_to_close, 0, side_of(view) + 1);
    }
    if (!is_in_window) {
        near->claimed = end;
    } else if (end > sent) {
        raise_to(&near->sent, end);
        if (packet->data_len)
            view->flow->moved_at = now;
    }
}

INLINE void track_ack(const struct packet *packet, const struct view *view, u32 timestamp, u64 now)
{
    struct side *near = view->near, *far = view->far;
    s64 sent = far->sent, acked = offset_of(ack_of(packet), near->ack_base, sent);
    if (acked < (s64)far->acked || (acked > sent && acked > (s64)far->claimed))
        return;
    if (acked > sent) {
        raise_to(&far->sent, acked);
        view->flow->moved_at = now;
    }
    raise_to(&far->acked, acked);
    near->window = net16(packet->tcp.window) << near->own_scale;
    near->timestamp = timestamp;
    near->heard_at = now;
}

// An end takes a reset only at the very number that it expects (RFC 5961), which without loss is one of these.
INLINE bool is_true_reset(const struct packet *packet, const struct side *near)
{
    u32 offset = seq_of(packet) - near->seq_base;
    return offset == (u32)near->sent || offset == (u32)near->acked || (near->fin && offset == (u32)near->fin - 1);
}

INLINE bool is_closed(const struct side *side) { return side->fin && SHARED(side->acked) == side->fin; }

// Says whether this is the packet that ends the flow.
INLINE bool track(struct __sk_buff *skb, const struct packet *packet, const struct view *view, u32 timestamp)
{
    if (packet->tcp.flags & RST) {
        if (SHARED(view->flow->state) != SWITCHED)
            return false;
        if (!is_true_reset(packet, view->near)) {
            // After a loss, the other end may expect a number between those, and then both ends fall silent.
            exchange(&view->flow->is_doubted, true);
            notify(view);
            return false;
        }
        swap_if(&view->flow->first_to_break, 0, side_of(view) + 1);
    } else {
        u64 now = bpf_ktime_get_coarse_ns();
        if (!(packet->tcp.flags & ACK))
            return false;
        track_data(skb, packet, view, now);
        track_ack(packet, view, timestamp, now);
        if (!is_closed(view->near) || !is_closed(view->far))
            return false;
    }
    return swap_if(&view->flow->state, SWITCHED, ENDED);
}
