// Joins a client's TCP connection to its backend's at the packet level. Whatever belongs to no switched flow goes on
// to the next tc program, unchanged. The work is in functions that aren't inlined, to keep within BPF's small stack.
// `quic.h` has all that is done to UDP.

#include "decide.h"
#include "forward.h"
#include "icmp.h"
#include "quic.h"

#define STEP static __attribute__((noinline))

// Reading the kernel's structs is open only to programs that allow the GPL.
char licence[] SECTION("license") = "Dual MIT/GPL";

// Finds the flow of an incoming segment, and takes note of one that has none yet.
STEP bool find_incoming(struct __sk_buff *skb, struct packet *packet, struct view *view)
{
    struct arrival_key key = {tuple_of_incoming(packet), skb->ifindex};
    bool is_known = find_flow(&key.tuple, view);
    if (!(packet->tcp.flags & SYN))
        // The flow may have been listed since the first look.
        return is_known || (note_segment(&key, packet) && find_flow(&key.tuple, view));
    // No SYN is forwarded, since it could open a connection that nobody has routed. On a live flow the socket answers
    // it, and the reset that a client gives to that ends the flow.
    if (is_known && is_over(SHARED(view->flow->state)))
        unlist(view->near);
    note_syn(&key, packet);
    return false;
}

STEP bool on_undecided(struct __sk_buff *skb, struct packet *packet, const struct view *view)
{
    return decide(skb, packet, view);
}

STEP int on_switched(struct __sk_buff *skb, const struct packet *packet, const struct view *view)
{
    u32 state = SHARED(view->flow->state);
    if (skb->tc_index == COPY_FOR_SOCKET)
        return deliver_copy(skb, packet, view, is_over(state));
    return state == CUT ? refuse(packet, view) : forward(skb, packet, view);
}

STEP int on_icmp(struct __sk_buff *skb, const struct packet *packet)
{
    return packet->is_v6 ? forward_too_big(skb, packet, true) : forward_too_big(skb, packet, false);
}

SECTION("classifier") int snigate_ingress(struct __sk_buff *skb)
{
    struct packet packet = {};
    struct view view;
    if (skb->pkt_type != PACKET_HOST || !read_ip(skb, &packet))
        return TCX_NEXT;
    if (packet.protocol == (packet.is_v6 ? ICMPV6 : ICMP))
        return on_icmp(skb, &packet);
    if (packet.protocol == UDP)
        return forward_quic(skb, &packet);
    if (!read_tcp(skb, &packet) || !find_incoming(skb, &packet, &view))
        return TCX_NEXT;
    if (!is_switched(SHARED(view.flow->state)) && on_undecided(skb, &packet, &view))
        send_copy(skb);
    // Another interface may be a lower one, or may carry forged packets that the kernel's own checks would refuse.
    if (!is_switched(SHARED(view.flow->state)) || view.near->ifindex != skb->ifindex)
        return TCX_NEXT;
    return on_switched(skb, &packet, &view);
}

SECTION("classifier") int snigate_egress(struct __sk_buff *skb)
{
    if (skb->tc_index == MADE_BY_GATEWAY) {
        skb->tc_index = 0;
        return bpf_redirect_neigh(skb->ifindex, NULL, 0, 0);
    }
    // Only what this machine's sockets send.
    if (skb->ingress_ifindex)
        return TCX_NEXT;
    struct packet packet = {};
    struct view view;
    if (!read_ip(skb, &packet))
        return TCX_NEXT;
    if (packet.protocol == UDP)
        return watch_quic(skb, &packet);
    if (!read_tcp(skb, &packet))
        return TCX_NEXT;
    struct tuple tuple = tuple_of_outgoing(&packet.ip, packet.is_v6, packet.tcp.source, packet.tcp.destination);
    u32 state = find_flow(&tuple, &view) ? SHARED(view.flow->state) : FREE;
    if (is_opening(&packet)) {
        if (is_over(state))
            unlist(view.near);
        return withhold_options(skb, &packet);
    }
    if (!is_switched(state) || view.near->ifindex != skb->ifindex)
        return TCX_NEXT;
    return restate(skb, &packet, &view, state == ENDED);
}

// This one is attached to nothing: the gateway runs it on a packet of its own making. A copy goes to the interface's
// egress program, which finds the next hop. So it takes the way of a forwarded packet, and meets no firewall.
SECTION("classifier") int snigate_send(struct __sk_buff *skb)
{
    skb->tc_index = MADE_BY_GATEWAY;
    return bpf_clone_redirect(skb, skb->ifindex, 0);
}
