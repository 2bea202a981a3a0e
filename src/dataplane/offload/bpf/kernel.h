// The part of Linux's interface that the programs use. With it, building them needs clang and no headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
// In the network's byte order.
typedef u16 be16;
typedef u32 be32;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)
#define INLINE static inline __attribute__((always_inline))
#define SECTION(name) __attribute__((section(name), used))
#define offsetof __builtin_offsetof
#define memcpy __builtin_memcpy
#define swap_if __sync_bool_compare_and_swap
#define exchange __sync_lock_test_and_set
#define SHARED(place) (*(volatile typeof(place) *)&(place))

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define net16(value) __builtin_bswap16(value)
#define net32(value) __builtin_bswap32(value)
#else
#define net16(value) ((u16)(value))
#define net32(value) ((u32)(value))
#endif

INLINE u32 min(u32 a, u32 b) { return a < b ? a : b; }

enum { TCX_NEXT = -1, TCX_DROP = 2 };
enum { PACKET_HOST = 0, TCP_ESTABLISHED = 1 };
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_LRU_HASH = 9, MAP_SK_STORAGE = 24, MAP_RINGBUF = 27 };
enum { BPF_F_NO_PREALLOC = 1, BPF_F_MMAPABLE = 1 << 10 };
enum { BPF_ANY = 0, BPF_NOEXIST = 1 };
enum { BPF_F_INGRESS = 1, BPF_F_RECOMPUTE_CSUM = 1, BPF_F_PSEUDO_HDR = 1 << 4, BPF_F_CURRENT_NETNS = -1 };
enum { BPF_F_MARK_MANGLED_0 = 1 << 5 };

// A map is described by the types of a struct's members.
#define NUMBER(name, value) int(*name)[value]
#define TYPE(name, type) typeof(type) *name

struct __sk_buff {
    u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
    u32 ingress_ifindex, ifindex, tc_index;
    u32 unused[30];
    struct bpf_sock *sk;
    u32 gso_size;
};

// The loader finds these members by name in the running kernel's own structs.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct net_device {
    int ifindex;
};
struct dst_entry {
    struct net_device *dev;
    void *xfrm, *lwtstate;
};
struct sock_common {
    volatile u8 skc_state;
};
struct sock {
    struct sock_common __sk_common;
    struct dst_entry *sk_dst_cache;
};
struct inet_sock {
    struct sock sk;
};
struct inet_connection_sock {
    struct inet_sock icsk_inet;
    u32 icsk_pmtu_cookie;
};
struct tcp_options_received {
    u32 ts_recent;
    u16 tstamp_ok : 1, sack_ok : 3, snd_wscale : 4, rcv_wscale : 4;
    u16 mss_clamp;
};
struct tcp_sock {
    struct inet_connection_sock inet_conn;
    u32 rcv_nxt, copied_seq, snd_una, write_seq, snd_wnd, tsoffset;
    u16 advmss;
    u8 tcp_usec_ts : 1;
    struct tcp_options_received rx_opt;
};
#pragma clang attribute pop

enum { FIELD_OFFSET, FIELD_SIZE, FIELD_EXISTS, FIELD_SIGNED, FIELD_LEFT_SHIFT, FIELD_RIGHT_SHIFT };
#define FIELD(member, what) __builtin_preserve_field_info(member, what)
#define HAS(member) FIELD(member, FIELD_EXISTS)
// Reads a bit field of a kernel struct, wherever this kernel has put it.
#define BITS(base, member)                                                                      \
    ({                                                                                          \
        u64 word = 0;                                                                           \
        u32 size = FIELD((base)->member, FIELD_SIZE);                                           \
        bpf_probe_read_kernel((void *)&word + (net16(1) == 1 ? 8 - size : 0), size,             \
                              (void *)(base) + FIELD((base)->member, FIELD_OFFSET));            \
        word << FIELD((base)->member, FIELD_LEFT_SHIFT) >> FIELD((base)->member, FIELD_RIGHT_SHIFT); \
    })

// A helper is called by its number.
#define HELPER(number, result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(9, long, bpf_skb_store_bytes, struct __sk_buff *, u32 at, const void *from, u32 len, u64 flags);
HELPER(11, long, bpf_l4_csum_replace, struct __sk_buff *, u32 at, u64 from, u64 to, u64 flags);
HELPER(13, long, bpf_clone_redirect, struct __sk_buff *, u32 ifindex, u64 flags);
HELPER(23, long, bpf_redirect, u32 ifindex, u64 flags);
HELPER(26, long, bpf_skb_load_bytes, const void *skb, u32 at, void *to, u32 len);
HELPER(28, s64, bpf_csum_diff, const void *from, u32 from_len, const void *to, u32 to_len, u32 seed);
HELPER(46, u64, bpf_get_socket_cookie, struct __sk_buff *);
HELPER(86, long, bpf_sk_release, void *sock);
HELPER(95, struct bpf_sock *, bpf_sk_fullsock, struct bpf_sock *);
HELPER(99, struct bpf_sock *, bpf_skc_lookup_tcp, void *skb, void *tuple, u32 len, u64 netns, u64 flags);
HELPER(107, void *, bpf_sk_storage_get, void *map, void *sock, void *value, u64 flags);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 len, const void *from);
HELPER(130, long, bpf_ringbuf_output, void *ring, const void *from, u64 len, u64 flags);
HELPER(137, struct tcp_sock *, bpf_skc_to_tcp_sock, void *sock);
HELPER(152, long, bpf_redirect_neigh, u32 ifindex, void *next_hop, int len, u64 flags);
HELPER(160, u64, bpf_ktime_get_coarse_ns, void);
HELPER(163, long, bpf_check_mtu, struct __sk_buff *, u32 ifindex, u32 *len, s32 change, u64 flags);
