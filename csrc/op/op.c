#include "op/op.h"

#define WHOLE(who_) {.who = (who_)}
#define PARTED(who_) {.who = (who_), .parted = true}
#define SLICED {.who = OST_EVERYONE, .sliced = true}

const ost_rule ost_rules[OST_KIND_COUNT] = {
    [OST_ALL_REDUCE] = {"all_reduce", OST_ALL_REDUCE, .reduces = true, .send = WHOLE(OST_EVERYONE),
                        .recv = WHOLE(OST_EVERYONE)},
    [OST_BROADCAST] = {"broadcast", OST_BROADCAST, .rooted = true, .send = WHOLE(OST_ROOT_ONLY),
                       .recv = WHOLE(OST_ALL_BUT_ROOT)},
    [OST_REDUCE] = {"reduce", OST_REDUCE, .rooted = true, .reduces = true,
                    .send = WHOLE(OST_EVERYONE), .recv = WHOLE(OST_ROOT_ONLY)},
    [OST_ALL_GATHER] = {"all_gather", OST_ALL_GATHER, .send = WHOLE(OST_EVERYONE),
                        .recv = PARTED(OST_EVERYONE)},
    [OST_REDUCE_SCATTER] = {"reduce_scatter", OST_REDUCE_SCATTER, .reduces = true,
                            .send = PARTED(OST_EVERYONE), .recv = WHOLE(OST_EVERYONE)},
    [OST_ALL_TO_ALL] = {"all_to_all", OST_ALL_TO_ALL, .send = PARTED(OST_EVERYONE),
                        .recv = PARTED(OST_EVERYONE)},
    [OST_GATHER] = {"gather", OST_GATHER, .rooted = true, .send = WHOLE(OST_EVERYONE),
                    .recv = PARTED(OST_ROOT_ONLY)},
    [OST_SCATTER] = {"scatter", OST_SCATTER, .rooted = true, .send = PARTED(OST_ROOT_ONLY),
                     .recv = WHOLE(OST_EVERYONE)},
    [OST_SEND] = {"send", OST_SEND, .pairwise = true, .send = WHOLE(OST_EVERYONE)},
    [OST_RECV] = {"recv", OST_RECV, .pairwise = true, .recv = WHOLE(OST_EVERYONE)},
    [OST_BARRIER] = {.name = "barrier", .carried_as = OST_BARRIER},
    [OST_CONNECT] = {.name = "connect", .carried_as = OST_CONNECT},
    [OST_SEND_PARTIAL] = {"send_partial", OST_SEND, .pairwise = true, .send = SLICED},
    [OST_RECV_PARTIAL] = {"recv_partial", OST_RECV, .pairwise = true, .recv = SLICED},
    [OST_ALL_GATHER_PARTIAL] = {"all_gather_partial", OST_ALL_GATHER, .send = SLICED,
                                .recv = PARTED(OST_EVERYONE)},
    [OST_BROADCAST_OBJECT] = {"broadcast_object", OST_BROADCAST, .rooted = true,
                              .send = WHOLE(OST_ROOT_ONLY), .recv = WHOLE(OST_ALL_BUT_ROOT)},
    [OST_ALL_GATHER_OBJECT] = {"all_gather_object", OST_ALL_GATHER, .send = WHOLE(OST_EVERYONE),
                               .recv = PARTED(OST_EVERYONE)},
};

size_t ost_op_count_elements(const ost_op *op)
{
    const bool sends = ost_op_sends(op, op->position);
    const ost_span *span = sends ? &op->send : &op->recv;
    const ost_side_rule rule = sends ? ost_rules[op->kind].send : ost_rules[op->kind].recv;
    if (!span->parts)
        return rule.parted ? span->count * (size_t)op->size : span->count;
    size_t count = 0;
    for (int32_t member = 0; member < op->size; member++)
        count += span->parts[member].count;
    return count;
}
