#include "op/aliasing.h"

#include <stdlib.h>

typedef struct {
    uintptr_t start, end;
    bool on_host, written;
} extent;

typedef struct {
    extent *items;
    size_t count;
} extent_list;

static bool is_in_place(const ost_op *op)
{
    return op->kind != OST_ALL_TO_ALL &&
           ost_op_send_part(op, op->position).data == ost_op_recv_part(op, op->position).data;
}

static void add(extent_list *list, const ost_op *op, ost_part part, bool written)
{
    if (part.count == 0)
        return;
    const uintptr_t start = (uintptr_t)part.data;
    list->items[list->count++] =
        (extent){start, start + part.count * op->dtype.size, op->device == OST_CPU, written};
}

static void add_side(extent_list *list, const ost_op *op, const ost_span *span, bool parted,
                     bool written)
{
    if (!span->parts) {
        const size_t count = span->count * (size_t)(parted ? op->size : 1);
        add(list, op, (ost_part){span->data, count}, written);
        return;
    }
    for (int32_t member = 0; member < op->size; member++)
        add(list, op, span->parts[member], written);
}

static void add_op(extent_list *list, const ost_op *op)
{
    const ost_rule *rule = &ost_rules[op->kind];
    /* In place, the own part is listed once, as the output that it is. */
    if (!is_in_place(op))
        add_side(list, op, &op->send, rule->send.parted, false);
    else if (op->send.parts)
        for (int32_t member = 0; member < op->size; member++)
            if (member != op->position)
                add(list, op, op->send.parts[member], false);
    add_side(list, op, &op->recv, rule->recv.parted, true);
}

static int compare_extents(const void *left, const void *right)
{
    const extent *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static ost_status check_extents(extent_list list, ost_error *error)
{
    if (list.count > 2) {
        qsort(list.items, list.count, sizeof *list.items, compare_extents);
    } else if (list.count == 2 && list.items[0].start > list.items[1].start) {
        const extent first = list.items[1];
        list.items[1] = list.items[0];
        list.items[0] = first;
    }
    uintptr_t used_until[2] = {0}, written_until[2] = {0};
    for (size_t i = 0; i < list.count; i++) {
        const extent item = list.items[i];
        uintptr_t *used = &used_until[item.on_host], *written = &written_until[item.on_host];
        const uintptr_t taken = item.written ? *used : *written;
        if (item.start < taken)
            return ost_fail(error, OST_ERR_VALUE,
                            "an output overlaps another tensor by %zu bytes; in place, the input "
                            "must be exactly the output, or this rank's part of the larger buffer",
                            (size_t)((taken < item.end ? taken : item.end) - item.start));
        *used = item.end > *used ? item.end : *used;
        *written = item.written ? item.end : *written;
    }
    return OST_OK;
}

ost_status ost_aliasing_check(const ost_op *const *ops, size_t count, ost_error *error)
{
    size_t most = 0;
    for (size_t i = 0; i < count; i++)
        most += 2 * (size_t)(ops[i]->send.parts || ops[i]->recv.parts ? ops[i]->size : 1);
    extent few[16];
    extent_list list = {.items = most <= OST_LENGTH(few) ? few : malloc(most * sizeof *few)};
    if (!list.items)
        return ost_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        add_op(&list, ops[i]);
    const ost_status status = check_extents(list, error);
    if (list.items != few)
        free(list.items);
    return status;
}
