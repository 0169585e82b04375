/* Applies the fusion settings to a list of gradients. */
#include "training/buckets.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Walks through the gradients, and tells where the user's lists cut them. */
typedef struct {
    const ost_fusion *fusion;
    size_t next; /* entry of the list */
    double total, passed, share;
} cutter;

static bool cuts_after(cutter *cuts, size_t index, size_t bytes)
{
    const ost_fusion *fusion = cuts->fusion;
    const size_t before = cuts->next;
    if (cuts->next < fusion->index_count && fusion->indices[cuts->next] == (int64_t)index)
        cuts->next++;
    cuts->passed += (double)bytes;
    while (cuts->next < fusion->percentage_count &&
           100 * cuts->passed >= (cuts->share + fusion->percentages[cuts->next]) * cuts->total)
        cuts->share += fusion->percentages[cuts->next++];
    return !fusion->enabled || cuts->next != before;
}

static void assign(ost_buckets *buckets, const ost_tensor_meta *metas, size_t count,
                   const ost_fusion *fusion)
{
    cutter cuts = {.fusion = fusion};
    for (size_t i = 0; i < count; i++)
        cuts.total += (double)ost_tensor_meta_bytes(&metas[i]);
    struct {
        bool is_open;
        size_t number, bytes;
    } filling[OST_TYPE_COUNT] = {0}, *bucket;
    for (size_t i = 0; i < count; i++) {
        const size_t bytes = ost_tensor_meta_bytes(&metas[i]);
        bucket = &filling[metas[i].dtype.type];
        if (!bucket->is_open || (fusion->cap && bytes && bucket->bytes + bytes > fusion->cap)) {
            bucket->is_open = true;
            bucket->number = buckets->count++;
            bucket->bytes = 0;
        }
        bucket->bytes += bytes;
        buckets->bucket_of[i] = bucket->number;
        if (cuts_after(&cuts, i, bytes))
            memset(filling, 0, sizeof filling);
    }
}

static void list_indices(ost_buckets *buckets, size_t count)
{
    for (size_t i = 0; i < count; i++)
        buckets->starts[buckets->bucket_of[i]]++;
    for (size_t b = 1; b <= buckets->count; b++)
        buckets->starts[b] += buckets->starts[b - 1];
    /* Each entry is its bucket's end by now, and filling from the back makes it the start. */
    for (size_t i = count; i-- > 0;)
        buckets->indices[--buckets->starts[buckets->bucket_of[i]]] = i;
}

ost_status ost_buckets_assign(ost_buckets *buckets, const ost_tensor_meta *metas, size_t count,
                              const ost_fusion *fusion, ost_error *error)
{
    *buckets = (ost_buckets){.starts = calloc(3 * count + 1, sizeof(size_t))};
    if (!buckets->starts)
        return ost_fail_memory(error);
    buckets->indices = buckets->starts + count + 1;
    buckets->bucket_of = buckets->indices + count;
    const int64_t last = fusion->index_count ? fusion->indices[fusion->index_count - 1] : -1;
    if (fusion->enabled && last >= (int64_t)count)
        return ost_fail(error, OST_ERR_VALUE,
                        "all_reduce_fusion_config has the index %" PRId64
                        ", but there are %zu gradients, numbered from 0",
                        last, count);
    assign(buckets, metas, count, fusion);
    list_indices(buckets, count);
    return OST_OK;
}

void ost_buckets_free(ost_buckets *buckets)
{
    free(buckets->starts);
    *buckets = (ost_buckets){0};
}
