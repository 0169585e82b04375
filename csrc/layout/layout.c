#include "layout/layout.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { SEED_ROUNDS = 4 };

void ost_grid_shape_describe(const ost_grid_shape *shape, char *text, size_t capacity)
{
    for (int32_t k = 0; k < shape->count; k++)
        ost_text_append(text, capacity, "%s%s=%d", k ? ", " : "", shape->axes[k].name,
                        shape->axes[k].degree);
}

ost_status ost_grid_shape_add(ost_grid_shape *shape, ost_axis axis, ost_error *error)
{
    for (int32_t k = 0; k < shape->count; k++)
        if (strcmp(shape->axes[k].name, axis.name) == 0)
            return ost_fail(error, OST_ERR_STRATEGY, "axis '%s' is repeated", axis.name);
    if (shape->count == OST_MAX_AXES)
        return ost_fail(error, OST_ERR_STRATEGY,
                        "a layout has at most %d axes; '%s' is one too many", OST_MAX_AXES,
                        axis.name);
    shape->axes[shape->count++] = axis;
    return OST_OK;
}

static void start_with_degrees(const ost_grid_shape *shape, ost_error *error)
{
    ost_error_set(error, OST_ERR_STRATEGY, "the degrees (");
    ost_grid_shape_describe(shape, error->message, sizeof error->message);
    ost_error_append(error, ") ");
}

#define REFUSE_DEGREES(...) \
    (start_with_degrees(shape, error), ost_error_append(error, __VA_ARGS__), OST_ERR_STRATEGY)

ost_status ost_grid_shape_fit(ost_grid_shape *shape, int32_t *size, const char *whole,
                              ost_error *error)
{
    ost_axis *inferred = NULL;
    int64_t product = 1;
    for (int32_t k = 0; k < shape->count; k++) {
        ost_axis *axis = &shape->axes[k];
        if (axis->degree == OST_DEGREE_INFERRED) {
            if (inferred)
                return REFUSE_DEGREES("may include only one -1");
            inferred = axis;
        } else if (axis->degree < 1) {
            return ost_fail(error, OST_ERR_STRATEGY,
                            "axis '%s' has degree %d; a degree is at least 1", axis->name,
                            axis->degree);
        } else if ((product *= axis->degree) > INT32_MAX) {
            return REFUSE_DEGREES("multiply to more than the limit of 2**31 - 1 ranks");
        }
    }
    if (*size < 0 && inferred)
        return REFUSE_DEGREES("include -1, but there are no ranks to infer it from");
    if (*size < 0)
        *size = (int32_t)product;
    if (inferred && (*size == 0 || *size % product != 0))
        return REFUSE_DEGREES("need a positive multiple of %" PRId64 ", but %s is %d", product,
                              whole, *size);
    if (inferred)
        inferred->degree = (int32_t)(*size / product);
    else if (product != *size)
        return REFUSE_DEGREES("multiply to %" PRId64 ", but %s is %d", product, whole, *size);
    return OST_OK;
}

/* Merges strides that continue each other. Equal sequences then have equal strides. */
static ost_ranks coalesced(const ost_ranks *ranks)
{
    ost_ranks merged = {.size = ranks->size, .first = ranks->first};
    for (int32_t k = 0; k < ranks->depth; k++) {
        ost_stride next = ranks->strides[k];
        if (merged.depth > 0 &&
            merged.strides[merged.depth - 1].stride == (int64_t)next.extent * next.stride)
            next.extent *= merged.strides[--merged.depth].extent;
        merged.strides[merged.depth++] = next;
    }
    return merged;
}

static bool strides_nest(const ost_ranks *ranks)
{
    ost_ranks sorted = *ranks;
    ost_ranks_sort(&sorted);
    int64_t span = 0;
    for (int32_t k = sorted.depth - 1; k >= 0; k--) {
        if (sorted.strides[k].stride <= span)
            return false;
        span += (int64_t)(sorted.strides[k].extent - 1) * sorted.strides[k].stride;
    }
    return true;
}

/* Sets grid and bounds by cutting `whole` where the axes meet. False if that cannot be done. */
static bool cut_at_axes(ost_layout *layout, ost_ranks whole)
{
    ost_stride pieces[OST_MAX_AXES];
    int32_t count = 0, next = 0;
    for (int32_t k = 0; k < layout->shape.count; k++) {
        for (int32_t missing = layout->shape.axes[k].degree; missing > 1;) {
            if (count == OST_MAX_AXES || next == whole.depth)
                return false;
            ost_stride *slowest = &whole.strides[next];
            const int32_t taken = missing < slowest->extent ? missing : slowest->extent;
            if (missing % taken != 0 || slowest->extent % taken != 0)
                return false;
            missing /= taken;
            slowest->extent /= taken;
            pieces[count++] =
                (ost_stride){.extent = taken, .stride = slowest->stride * slowest->extent};
            next += slowest->extent == 1;
        }
        layout->bounds[k + 1] = count;
    }
    layout->grid = ost_ranks_strided(whole.first, pieces, count);
    return true;
}

static int compare_keys(const void *left, const void *right)
{
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static int32_t key_rank(uint64_t key)
{
    return (int32_t)(key >> 32U);
}

static ost_status keep_as_list(ost_layout *layout, ost_error *error)
{
    ost_ranks *cells = &layout->cells;
    const size_t size = (size_t)cells->size;
    if (!cells->list) {
        int32_t *list = malloc(size * sizeof *list);
        if (!list)
            return ost_fail_memory(error);
        for (int32_t cell = 0; cell < cells->size; cell++)
            list[cell] = ost_ranks_at(cells, cell);
        *cells = ost_ranks_adopt(list, cells->size);
    }
    uint64_t *keys = layout->by_rank = malloc(size * sizeof *keys);
    if (!keys)
        return ost_fail_memory(error);
    for (size_t cell = 0; cell < size; cell++)
        keys[cell] = (uint64_t)cells->list[cell] << 32U | cell;
    qsort(keys, size, sizeof *keys, compare_keys);
    for (size_t i = 1; i < size; i++)
        if (key_rank(keys[i]) == key_rank(keys[i - 1]))
            return ost_fail(error, OST_ERR_STRATEGY, "rank %d is repeated", key_rank(keys[i]));
    cut_at_axes(layout, ost_ranks_range(0, cells->size));
    return OST_OK;
}

static ost_status build(ost_layout *layout, bool has_ranks, ost_error *error)
{
    int32_t size = has_ranks ? layout->cells.size : -1;
    OST_TRY(ost_grid_shape_fit(&layout->shape, &size, "the number of ranks", error));
    if (!has_ranks)
        layout->cells = ost_ranks_range(0, size);
    if (!layout->cells.list) {
        layout->cells = coalesced(&layout->cells);
        if (strides_nest(&layout->cells) && cut_at_axes(layout, layout->cells))
            return OST_OK;
    }
    return keep_as_list(layout, error);
}

ost_status ost_layout_init(ost_layout *layout, const ost_grid_shape *shape, ost_ranks *ranks,
                           ost_error *error)
{
    *layout = (ost_layout){.shape = *shape};
    if (ranks)
        layout->cells = *ranks;
    const ost_status status = build(layout, ranks != NULL, error);
    if (status != OST_OK)
        ost_layout_free(layout);
    return status;
}

void ost_layout_free(ost_layout *layout)
{
    ost_ranks_free(&layout->cells);
    free(layout->by_rank);
    layout->by_rank = NULL;
}

bool ost_ranks_equal(const ost_ranks *a, const ost_ranks *b)
{
    if (a->size != b->size)
        return false;
    if (!a->list && !b->list) {
        const ost_ranks left = coalesced(a), right = coalesced(b);
        return left.first == right.first && left.depth == right.depth &&
               memcmp(left.strides, right.strides, (size_t)left.depth * sizeof(ost_stride)) == 0;
    }
    for (int32_t i = 0; i < a->size; i++)
        if (ost_ranks_at(a, i) != ost_ranks_at(b, i))
            return false;
    return true;
}

bool ost_layout_equal(const ost_layout *a, const ost_layout *b)
{
    if (a->shape.count != b->shape.count)
        return false;
    for (int32_t k = 0; k < a->shape.count; k++)
        if (a->shape.axes[k].degree != b->shape.axes[k].degree ||
            strcmp(a->shape.axes[k].name, b->shape.axes[k].name) != 0)
            return false;
    return ost_ranks_equal(&a->cells, &b->cells);
}

static uint64_t add_name(uint64_t hash, const char *name)
{
    return ost_hash_add(hash, ost_hash_bytes(name, strlen(name)));
}

uint64_t ost_layout_hash(const ost_layout *layout)
{
    uint64_t hash = ost_ranks_hash(&layout->cells);
    for (int32_t k = 0; k < layout->shape.count; k++) {
        const ost_axis axis = layout->shape.axes[k];
        hash = ost_hash_add(add_name(hash, axis.name), (uint64_t)axis.degree);
    }
    return hash;
}

static int compare_rank_to_key(const void *rank, const void *key)
{
    const int64_t a = *(const int64_t *)rank, b = key_rank(*(const uint64_t *)key);
    return (a > b) - (a < b);
}

int32_t ost_layout_find(const ost_layout *layout, int64_t rank)
{
    if (!layout->by_rank)
        return ost_ranks_find(&layout->cells, rank);
    const uint64_t *key = bsearch(&rank, layout->by_rank, (size_t)layout->cells.size, sizeof *key,
                                  compare_rank_to_key);
    return key ? (int32_t)(*key & UINT32_MAX) : -1;
}

ost_status ost_layout_locate(const ost_layout *layout, int64_t rank, int32_t *cell,
                             ost_error *error)
{
    if ((*cell = ost_layout_find(layout, rank)) >= 0)
        return OST_OK;
    ost_error_set(error, OST_ERR_STRATEGY, "rank %" PRId64 " is not in the layout (", rank);
    ost_grid_shape_describe(&layout->shape, error->message, sizeof error->message);
    ost_error_append(error, "), whose ranks are ");
    ost_ranks_describe(&layout->cells, error->message, sizeof error->message);
    return OST_ERR_STRATEGY;
}

int32_t ost_layout_highest_rank(const ost_layout *layout)
{
    const int32_t last = layout->cells.size - 1;
    if (layout->by_rank)
        return key_rank(layout->by_rank[last]);
    ost_ranks sorted = layout->cells;
    ost_ranks_sort(&sorted);
    return ost_ranks_at(&sorted, last);
}

void ost_layout_coords(const ost_layout *layout, int32_t cell, int32_t coords[OST_MAX_AXES])
{
    for (int32_t k = layout->shape.count - 1; k >= 0; k--) {
        coords[k] = cell % layout->shape.axes[k].degree;
        cell /= layout->shape.axes[k].degree;
    }
}

int32_t ost_layout_cell(const ost_layout *layout, const int32_t coords[OST_MAX_AXES])
{
    int32_t cell = 0;
    for (int32_t k = 0; k < layout->shape.count; k++)
        cell = cell * layout->shape.axes[k].degree + coords[k];
    return cell;
}

/* A Feistel network: a permutation of the 32-bit numbers for every key. A hash cut to 32 bits
 * would give two of 100,000 ranks one seed more often than not. */
static uint32_t permute(uint32_t value, uint64_t key)
{
    uint32_t left = value >> 16U, right = value & UINT16_MAX;
    for (uint64_t round = 0; round < SEED_ROUNDS; round++) {
        const uint32_t mixed = left ^ (uint16_t)ost_hash_add(key, round << 16U | right);
        left = right;
        right = mixed;
    }
    return left << 16U | right;
}

uint32_t ost_layout_seed(const ost_layout *layout, uint64_t base, int32_t cell,
                         const ost_axes *axes)
{
    const ost_axis *all = layout->shape.axes;
    int32_t by_name[OST_MAX_AXES], coords[OST_MAX_AXES];
    for (int32_t i = 0; i < axes->count; i++) {
        int32_t slot = i;
        for (; slot > 0 && strcmp(all[by_name[slot - 1]].name, all[axes->index[i]].name) > 0;
             slot--)
            by_name[slot] = by_name[slot - 1];
        by_name[slot] = axes->index[i];
    }
    ost_layout_coords(layout, cell, coords);
    uint64_t key = base;
    int32_t position = 0;
    for (int32_t i = 0; i < axes->count; i++) {
        key = add_name(key, all[by_name[i]].name);
        position = position * all[by_name[i]].degree + coords[by_name[i]];
    }
    return permute((uint32_t)position, key);
}
