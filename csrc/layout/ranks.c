#include "layout/ranks.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { RANKS_SHOWN = 8 };

ost_ranks ost_ranks_strided(int32_t first, const ost_stride *strides, int32_t depth)
{
    ost_ranks ranks = {.size = 1, .first = first};
    for (int32_t k = 0; k < depth; k++) {
        ranks.size *= strides[k].extent;
        if (strides[k].extent > 1)
            ranks.strides[ranks.depth++] = strides[k];
    }
    return ranks;
}

ost_ranks ost_ranks_range(int32_t first, int32_t size)
{
    return ost_ranks_strided(first, &(ost_stride){.extent = size, .stride = 1}, 1);
}

ost_ranks ost_ranks_adopt(int32_t *list, int32_t size)
{
    return (ost_ranks){.size = size, .list = list};
}

ost_status ost_ranks_copy(ost_ranks *copy, const ost_ranks *ranks, ost_error *error)
{
    *copy = *ranks;
    if (!ranks->list)
        return OST_OK;
    const size_t bytes = (size_t)ranks->size * sizeof *ranks->list;
    if (!(copy->list = malloc(bytes + sizeof *ranks->list)))
        return ost_fail_memory(error);
    memcpy(copy->list, ranks->list, bytes);
    return OST_OK;
}

void ost_ranks_free(ost_ranks *ranks)
{
    free(ranks->list);
    *ranks = (ost_ranks){0};
}

int32_t ost_ranks_at(const ost_ranks *ranks, int32_t position)
{
    if (ranks->list)
        return ranks->list[position];
    int32_t rank = ranks->first;
    for (int32_t k = ranks->depth - 1; k >= 0; k--) {
        rank += position % ranks->strides[k].extent * ranks->strides[k].stride;
        position /= ranks->strides[k].extent;
    }
    return rank;
}

static int32_t lowest_strided(const ost_ranks *ranks)
{
    int32_t lowest = ranks->first;
    for (int32_t k = 0; k < ranks->depth; k++)
        if (ranks->strides[k].stride < 0)
            lowest += (ranks->strides[k].extent - 1) * ranks->strides[k].stride;
    return lowest;
}

/* Lists the dimensions from the widest stride to the narrowest. */
static void order_by_stride(const ost_ranks *ranks, int32_t *order)
{
    for (int32_t k = 0; k < ranks->depth; k++) {
        const int32_t width = abs(ranks->strides[k].stride);
        int32_t slot = k;
        for (; slot > 0 && abs(ranks->strides[order[slot - 1]].stride) < width; slot--)
            order[slot] = order[slot - 1];
        order[slot] = k;
    }
}

static int32_t find_strided(const ost_ranks *ranks, int64_t rank)
{
    const int32_t lowest = lowest_strided(ranks);
    if (ranks->size == 0 || rank < lowest)
        return -1;
    int32_t order[OST_MAX_AXES], index[OST_MAX_AXES] = {0};
    order_by_stride(ranks, order);
    int64_t offset = rank - lowest;
    for (int32_t i = 0; i < ranks->depth; i++) {
        const ost_stride dimension = ranks->strides[order[i]];
        const int64_t steps = offset / abs(dimension.stride);
        if (steps >= dimension.extent)
            return -1;
        offset %= abs(dimension.stride);
        index[order[i]] = (int32_t)(dimension.stride < 0 ? dimension.extent - 1 - steps : steps);
    }
    int32_t position = 0;
    for (int32_t k = 0; k < ranks->depth; k++)
        position = position * ranks->strides[k].extent + index[k];
    return offset == 0 ? position : -1;
}

int32_t ost_ranks_find(const ost_ranks *ranks, int64_t rank)
{
    if (!ranks->list)
        return find_strided(ranks, rank);
    for (int32_t position = 0; position < ranks->size; position++)
        if (ranks->list[position] == rank)
            return position;
    return -1;
}

static int compare_ranks(const void *left, const void *right)
{
    const int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

void ost_ranks_sort(ost_ranks *ranks)
{
    if (ranks->list) {
        qsort(ranks->list, (size_t)ranks->size, sizeof *ranks->list, compare_ranks);
        return;
    }
    const ost_ranks given = *ranks;
    int32_t order[OST_MAX_AXES];
    order_by_stride(&given, order);
    ranks->first = lowest_strided(&given);
    for (int32_t k = 0; k < given.depth; k++) {
        ranks->strides[k] = given.strides[order[k]];
        ranks->strides[k].stride = abs(ranks->strides[k].stride);
    }
}

static ost_status check_sorted(const ost_ranks *sorted, int32_t world_size, ost_error *error)
{
    const int32_t lowest = ost_ranks_at(sorted, 0);
    const int32_t highest = ost_ranks_at(sorted, sorted->size - 1);
    if (lowest < 0 || highest >= world_size)
        return ost_fail(error, OST_ERR_STRATEGY,
                        "rank %d is outside the job, whose ranks are 0 to %d",
                        lowest < 0 ? lowest : highest, world_size - 1);
    for (int32_t i = 1; sorted->list && i < sorted->size; i++)
        if (sorted->list[i] == sorted->list[i - 1])
            return ost_fail(error, OST_ERR_STRATEGY, "rank %d is repeated", sorted->list[i]);
    return OST_OK;
}

ost_status ost_ranks_check(const ost_ranks *ranks, int32_t world_size, ost_error *error)
{
    if (ranks->size < 1)
        return ost_fail(error, OST_ERR_STRATEGY, "a group needs at least one rank");
    ost_ranks sorted;
    OST_TRY(ost_ranks_copy(&sorted, ranks, error));
    ost_ranks_sort(&sorted);
    const ost_status status = check_sorted(&sorted, world_size, error);
    ost_ranks_free(&sorted);
    return status;
}

/* The hash is the polynomial sum(rank[i] * x^i) modulo a prime. Unlike a byte-wise hash, it has a
 * closed form for "this run again, shifted by a stride", so a strided set is never enumerated. */
static const uint64_t PRIME = (UINT64_C(1) << 61U) - 1;
static const uint64_t X = UINT64_C(0x0b7e151628aed2a7);

typedef struct {
    uint64_t sum;   /* of rank[i] * x^i */
    uint64_t ones;  /* of x^i */
    uint64_t power; /* x^length */
} run_hash;

static const run_hash EMPTY_RUN = {.power = 1};

static uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c)
{
    const __uint128_t wide = (__uint128_t)a * b + c;
    const uint64_t folded = (uint64_t)(wide & PRIME) + (uint64_t)(wide >> 61U);
    return folded >= PRIME ? folded - PRIME : folded;
}

static uint64_t residue(int64_t value)
{
    return value < 0 ? PRIME - (uint64_t)-value : (uint64_t)value;
}

static run_hash single(int32_t rank)
{
    return (run_hash){.sum = residue(rank), .ones = 1, .power = X};
}

/* `head`, followed by `tail` with `shift` added to each of its ranks. */
static run_hash join(run_hash head, run_hash tail, int64_t shift)
{
    const uint64_t shifted = multiply_add(residue(shift), tail.ones, tail.sum);
    return (run_hash){.sum = multiply_add(head.power, shifted, head.sum),
                      .ones = multiply_add(head.power, tail.ones, head.ones),
                      .power = multiply_add(head.power, tail.power, 0)};
}

static run_hash repeat(run_hash run, ost_stride dimension)
{
    run_hash whole = EMPTY_RUN;
    int64_t done = 0;
    for (int64_t copies = 1; done < dimension.extent; copies *= 2) {
        if (dimension.extent / copies % 2) {
            whole = join(whole, run, done * dimension.stride);
            done += copies;
        }
        run = join(run, run, copies * dimension.stride);
    }
    return whole;
}

uint64_t ost_ranks_hash(const ost_ranks *ranks)
{
    run_hash run = ranks->list ? EMPTY_RUN : single(ranks->first);
    for (int32_t i = 0; ranks->list && i < ranks->size; i++)
        run = join(run, single(ranks->list[i]), 0);
    for (int32_t k = ranks->depth - 1; k >= 0; k--)
        run = repeat(run, ranks->strides[k]);
    return ost_hash_add(run.sum, (uint64_t)ranks->size);
}

void ost_ranks_describe(const ost_ranks *ranks, char *text, size_t capacity)
{
    const int32_t shown = ranks->size > RANKS_SHOWN ? RANKS_SHOWN / 2 : ranks->size;
    ost_text_append(text, capacity, "[");
    for (int32_t i = 0; i < shown; i++)
        ost_text_append(text, capacity, "%s%d", i ? ", " : "", ost_ranks_at(ranks, i));
    if (shown < ranks->size)
        ost_text_append(text, capacity, ", ..., %d", ost_ranks_at(ranks, ranks->size - 1));
    ost_text_append(text, capacity, "]");
}
