#include "checkpoint/reshard/plan.h"

#include <stdlib.h>

enum { ALIGNMENT = 16 };

/* On the CPU, a round with few peers is kept so small that it stays in the cache from the packing
 * to the unpacking. */
enum { CPU_BYTES_PER_PEER = 2 << 20 };

/* Returns `items` with room for `needed`, or NULL with `items` left as they are. */
static void *grow(void *items, size_t *capacity, size_t needed, size_t item_bytes)
{
    if (items && needed <= *capacity)
        return items;
    void *grown = realloc(items, (2 * needed + 1) * item_bytes);
    *capacity = grown ? 2 * needed + 1 : *capacity;
    return grown;
}

static int compare_ranks(const void *left, const void *right)
{
    const int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

/* The rank's place among the holders, or -1. */
static int64_t find_holder(const ost_held_part *part, int32_t rank)
{
    const int32_t *found =
        bsearch(&rank, part->holders, part->holder_count, sizeof rank, compare_ranks);
    return found ? found - part->holders : -1;
}

/* Adds the elements [begin, end) of `whole`, unless there are none. */
static ost_status add_transfer(ost_traffic *traffic, const ost_transfer *whole, int32_t peer,
                               int64_t begin, int64_t end, ost_error *error)
{
    ost_transfer transfer = *whole;
    transfer.peer = peer;
    transfer.begin = begin > 0 ? begin : 0;
    transfer.end = end < whole->end ? end : whole->end;
    if (transfer.begin >= transfer.end)
        return OST_OK;
    ost_transfer *grown =
        grow(traffic->transfers, &traffic->capacity, traffic->transfer_count + 1, sizeof transfer);
    if (!grown)
        return ost_fail_memory(error);
    traffic->transfers = grown;
    transfer.offset = traffic->transfer_count; /* until the transfers are sorted */
    grown[traffic->transfer_count++] = transfer;
    return OST_OK;
}

/* Where a holder's stretch of the line begins. */
static int64_t stretch_of(int64_t holder, int64_t holders, int64_t line)
{
    return holder * (line / holders) + (holder < line % holders ? holder : line % holders);
}

static ost_status add_transfers(ost_reshard_plan *plan, const ost_transfer *whole,
                                const ost_held_part *source, const ost_held_part *target,
                                ost_error *error)
{
    const int64_t holders = (int64_t)source->holder_count, own = find_holder(source, plan->rank);
    int64_t line = 0;
    for (size_t i = 0; i < target->holder_count; i++)
        line += find_holder(source, target->holders[i]) < 0 ? whole->end : 0;
    int64_t at = 0;
    for (size_t i = 0; i < target->holder_count; i++) {
        const int32_t receiver = target->holders[i];
        if (find_holder(source, receiver) >= 0) {
            if (receiver == plan->rank)
                OST_TRY(
                    add_transfer(&plan->traffic[OST_KEPT], whole, receiver, 0, whole->end, error));
            continue;
        }
        if (own >= 0)
            OST_TRY(add_transfer(&plan->traffic[OST_SENT], whole, receiver,
                                 stretch_of(own, holders, line) - at,
                                 stretch_of(own + 1, holders, line) - at, error));
        for (int64_t holder = 0; receiver == plan->rank && holder < holders; holder++)
            OST_TRY(add_transfer(&plan->traffic[OST_RECEIVED], whole, source->holders[holder],
                                 stretch_of(holder, holders, line) - at,
                                 stretch_of(holder + 1, holders, line) - at, error));
        at += whole->end;
    }
    return OST_OK;
}

static ost_status add_pair(ost_reshard_plan *plan, const ost_family *family,
                           const ost_held_part *source, const ost_held_part *target,
                           ost_error *error)
{
    ost_region common;
    if (!ost_regions_intersect(&source->region, &target->region, &common))
        return OST_OK;
    const size_t ndim = (size_t)common.ndim, box = plan->number_count;
    int64_t *numbers = grow(plan->numbers, &plan->capacity, box + 3 * ndim, sizeof *numbers);
    if (!numbers)
        return ost_fail_memory(error);
    plan->numbers = numbers;
    plan->number_count += 3 * ndim;
    for (size_t k = 0; k < ndim; k++) {
        numbers[box + k] = common.shape[k];
        numbers[box + ndim + k] = common.start[k] - source->region.start[k];
        numbers[box + 2 * ndim + k] = common.start[k] - target->region.start[k];
    }
    const ost_dtype from = family->sides[OST_SOURCE].dtype, to = family->sides[OST_TARGET].dtype;
    const int64_t count = common.last - common.first;
    const ost_transfer whole = {.ndim = common.ndim,
                                .dtype = from.size < to.size ? from : to,
                                .first_tensor = {family->sides[OST_SOURCE].first_tensor,
                                                 family->sides[OST_TARGET].first_tensor},
                                .box = box,
                                .first = common.first,
                                .count = count,
                                .end = count * family->tensor_count};
    plan->casts |= !ost_dtype_equal(from, to);
    plan->longest = (size_t)count > plan->longest ? (size_t)count : plan->longest;
    return add_transfers(plan, &whole, source, target, error);
}

ost_status ost_reshard_plan_add(ost_reshard_plan *plan, const ost_family *family, ost_error *error)
{
    const ost_held_part *sources = family->sides[OST_SOURCE].parts;
    const ost_held_part *targets = family->sides[OST_TARGET].parts;
    const size_t target_count = family->sides[OST_TARGET].part_count;
    /* This rank's own target parts lie in [first, last), and usually are only one. */
    size_t first = target_count, last = 0;
    for (size_t t = 0; t < target_count; t++)
        if (find_holder(&targets[t], plan->rank) >= 0) {
            first = t < first ? t : first;
            last = t + 1;
        }
    for (size_t s = 0; s < family->sides[OST_SOURCE].part_count; s++) {
        const bool holds = find_holder(&sources[s], plan->rank) >= 0;
        for (size_t t = holds ? 0 : first; t < (holds ? target_count : last); t++)
            OST_TRY(add_pair(plan, family, &sources[s], &targets[t], error));
    }
    return OST_OK;
}

/* Within a flow, wide types come first, which aligns every element without padding. */
static int compare_transfers(const void *left, const void *right)
{
    const ost_transfer *a = left, *b = right;
    if (a->peer != b->peer)
        return a->peer < b->peer ? -1 : 1;
    if (a->dtype.size != b->dtype.size)
        return a->dtype.size > b->dtype.size ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static ost_status make_flows(ost_traffic *traffic, ost_error *error)
{
    if (traffic->transfer_count == 0)
        return OST_OK;
    qsort(traffic->transfers, traffic->transfer_count, sizeof(ost_transfer), compare_transfers);
    size_t capacity = 0;
    for (size_t i = 0; i < traffic->transfer_count; i++) {
        ost_transfer *transfer = &traffic->transfers[i];
        if (i == 0 || transfer->peer != transfer[-1].peer) {
            ost_flow *grown =
                grow(traffic->flows, &capacity, traffic->flow_count + 1, sizeof *grown);
            if (!grown)
                return ost_fail_memory(error);
            traffic->flows = grown;
            grown[traffic->flow_count++] =
                (ost_flow){.peer = transfer->peer, .transfers = transfer};
        }
        ost_flow *flow = &traffic->flows[traffic->flow_count - 1];
        const size_t bytes = (size_t)(transfer->end - transfer->begin) * transfer->dtype.size;
        transfer->offset = flow->bytes;
        flow->transfer_count++;
        flow->bytes += bytes;
        traffic->bytes += bytes;
    }
    return OST_OK;
}

ost_status ost_reshard_plan_finish(ost_reshard_plan *plan, ost_error *error)
{
    for (int direction = 0; direction < OST_DIRECTIONS; direction++)
        OST_TRY(make_flows(&plan->traffic[direction], error));
    return OST_OK;
}

void ost_reshard_plan_free(ost_reshard_plan *plan)
{
    for (int direction = 0; direction < OST_DIRECTIONS; direction++) {
        free(plan->traffic[direction].flows);
        free(plan->traffic[direction].transfers);
    }
    free(plan->numbers);
}

static size_t divide_up(size_t a, size_t b)
{
    return (a + b - 1) / b;
}

static size_t rounds_for(const ost_traffic *traffic, bool is_on_device)
{
    const size_t cached = traffic->flow_count * CPU_BYTES_PER_PEER;
    const size_t most = is_on_device || cached > OST_ROUND_BYTES ? OST_ROUND_BYTES : cached;
    return traffic->bytes ? divide_up(traffic->bytes, most) : 0;
}

size_t ost_reshard_count_rounds(const ost_reshard_plan *plan, bool is_on_device)
{
    const size_t sending = rounds_for(&plan->traffic[OST_SENT], is_on_device);
    const size_t receiving = rounds_for(&plan->traffic[OST_RECEIVED], is_on_device);
    return sending > receiving ? sending : receiving;
}

ost_slice ost_flow_slice(const ost_flow *flow, size_t round, size_t rounds)
{
    const size_t each = divide_up(flow->bytes, rounds * ALIGNMENT) * ALIGNMENT;
    const size_t begin = round * each < flow->bytes ? round * each : flow->bytes;
    const size_t end = begin + each < flow->bytes ? begin + each : flow->bytes;
    return (ost_slice){begin, end, divide_up(end - begin, ALIGNMENT) * ALIGNMENT};
}

size_t ost_traffic_round_bytes(const ost_traffic *traffic, size_t round, size_t rounds)
{
    size_t bytes = 0;
    for (size_t i = 0; i < traffic->flow_count; i++)
        bytes += ost_flow_slice(&traffic->flows[i], round, rounds).padded;
    return bytes;
}
