// Reads and changes TCP options, in whatever order and alignment they come.
#pragma once

#include "packet.h"

enum { OPTION_END, OPTION_NOP, OPTION_MSS, OPTION_SACK = 5, OPTION_TIMESTAMPS = 8 };

#define ONLY(kind) (1u << (kind))
#define EVERY_OPTION (~0u)

struct option_edit {
    // A bit for each kind that stays, and the last bit for all higher kinds. The others become padding.
    u32 keep;
    u32 timestamp_shift, echo_shift, sack_shift;
    // What was found, before any shift.
    u32 timestamp, echo, mss;
};

// The verifier has to see that no index leaves the header.
INLINE u8 *option_byte(struct tcp *tcp, u64 at)
{
    asm volatile("" : "+r"(at));
    return &tcp->options[at < sizeof tcp->options ? at : 0];
}

// Gives the number at `at`, and adds `shift` to it. Not being static, it is verified once and not at each call.
__attribute__((noinline)) u32 shift_number(struct tcp *tcp, u32 at, u32 shift)
{
    u64 start = at;
    asm volatile("" : "+r"(start));
    if (!tcp || start > sizeof tcp->options - 4)
        return 0;
    u8 *bytes = &tcp->options[start];
    u32 number = bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3], shifted = number + shift;
    bytes[0] = shifted >> 24, bytes[1] = shifted >> 16, bytes[2] = shifted >> 8, bytes[3] = shifted;
    return number;
}

// Gives where the next option starts, which is beyond `end` if this one is malformed.
__attribute__((noinline)) u32 edit_option(struct tcp *tcp, struct option_edit *edit, u32 at, u32 end)
{
    if (!tcp || !edit)
        return end + 1;
    u32 kind = *option_byte(tcp, at), len = *option_byte(tcp, at + 1);
    if (kind <= OPTION_NOP)
        return kind == OPTION_END ? end : at + 1;
    if (len < 2 || at + len > end)
        return end + 1;
    if (!(edit->keep & ONLY(min(kind, 31)))) {
        for (u32 byte = 0; byte < sizeof tcp->options && byte < len; byte++)
            *option_byte(tcp, at + byte) = OPTION_NOP;
    } else if (kind == OPTION_TIMESTAMPS && len == 10) {
        edit->timestamp = shift_number(tcp, at + 2, edit->timestamp_shift);
        edit->echo = shift_number(tcp, at + 6, edit->echo_shift);
    } else if (kind == OPTION_SACK) {
        for (u32 edge = 2; edge < sizeof tcp->options && edge + 4 <= len; edge += 4)
            shift_number(tcp, at + edge, edit->sack_shift);
    } else if (kind == OPTION_MSS && len == 4) {
        edit->mss = shift_number(tcp, at, 0) & 0xffff;
    }
    return at + len;
}

// False if they are malformed.
__attribute__((noinline)) int edit_options(struct tcp *tcp, struct option_edit *edit)
{
    if (!tcp || !edit)
        return false;
    u32 at = 0, end = (tcp->words >> 4 << 2) - offsetof(struct tcp, options);
    for (u32 count = 0; count < sizeof tcp->options && at < end; count++)
        at = edit_option(tcp, edit, at, end);
    return at == end;
}

INLINE struct option_edit read_options(struct tcp *tcp)
{
    struct option_edit found = {.keep = EVERY_OPTION};
    edit_options(tcp, &found);
    return found;
}
