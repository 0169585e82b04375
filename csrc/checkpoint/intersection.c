/* Finds the runs of bytes that two regions share, and reads them through a window. */
#include "checkpoint/intersection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/checksums.h"

/* Small enough to stay in the processor's cache from the read to the check to the copy. */
enum { WINDOW_BLOCKS = 64, WINDOW_BYTES = WINDOW_BLOCKS * OST_CHECKSUM_BLOCK };

enum { SAVED, WANTED, SIDES };

/* The common box, as equally long runs that are contiguous on both sides. Offsets are in bytes from
 * the start of each side's region, and rise from run to run. */
typedef struct {
    int64_t bytes;
    int64_t from, to;    /* the common elements, as bytes of all runs end to end */
    int64_t first, last; /* the runs that have some of those */
    int32_t ndim;        /* of the grid of runs, innermost first */
    int64_t dims[OST_MAX_DIMS], steps[SIDES][OST_MAX_DIMS];
    int64_t origin[SIDES], saved_bytes;
} runs;

/* The part of a run that both regions hold. */
typedef struct {
    int64_t at[SIDES], bytes;
} run;

typedef struct {
    char *data;
    int64_t from, to;
    int64_t alignment; /* a block, or 1 if there are no checksums */
} window;

typedef struct {
    int file;
    int64_t offset;
    const char *checksums;
} saved_part;

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t most(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static void find_runs(const ost_region *const sides[SIDES], int64_t element_bytes, runs *all)
{
    all->first = all->last = 0;
    all->saved_bytes = (sides[SAVED]->last - sides[SAVED]->first) * element_bytes;
    ost_region common;
    if (!ost_regions_intersect(sides[SAVED], sides[WANTED], &common))
        return;
    int64_t step[SIDES] = {element_bytes, element_bytes};
    all->bytes = element_bytes;
    all->ndim = 0;
    for (int side = 0; side < SIDES; side++)
        all->origin[side] = -sides[side]->first * element_bytes;
    for (int32_t k = common.ndim - 1; k >= 0; k--) {
        if (step[SAVED] == all->bytes && step[WANTED] == all->bytes) {
            all->bytes *= common.shape[k];
        } else {
            all->steps[SAVED][all->ndim] = step[SAVED];
            all->steps[WANTED][all->ndim] = step[WANTED];
            all->dims[all->ndim++] = common.shape[k];
        }
        for (int side = 0; side < SIDES; side++) {
            all->origin[side] += (common.start[k] - sides[side]->start[k]) * step[side];
            step[side] *= sides[side]->shape[k];
        }
    }
    all->from = common.first * element_bytes;
    all->to = common.last * element_bytes;
    all->first = all->from / all->bytes;
    all->last = (all->to - 1) / all->bytes + 1;
}

static run common_run(const runs *all, int64_t number)
{
    const int64_t skipped = most(0, all->from - number * all->bytes);
    run found = {{all->origin[SAVED] + skipped, all->origin[WANTED] + skipped},
                 least(all->bytes, all->to - number * all->bytes) - skipped};
    for (int32_t k = 0; k < all->ndim; k++) {
        const int64_t index = k + 1 < all->ndim ? number % all->dims[k] : number;
        found.at[SAVED] += index * all->steps[SAVED][k];
        found.at[WANTED] += index * all->steps[WANTED][k];
        if (k + 1 < all->ndim)
            number /= all->dims[k];
    }
    return found;
}

static window new_window(const ost_saved_parts *parts, char *data)
{
    return (window){.data = data, .alignment = parts->checksums ? OST_CHECKSUM_BLOCK : 1};
}

/* Starts the window at byte `from` of run `number`, and extends it up to a gap of a whole block. */
static void place_window(const runs *all, int64_t number, int64_t from, window *view)
{
    view->from = from - from % view->alignment;
    view->to = view->from;
    const int64_t farthest = least(view->from + WINDOW_BYTES, all->saved_bytes);
    for (; number < all->last && view->to < farthest; number++) {
        const run next = common_run(all, number);
        if (next.at[SAVED] >= view->to + OST_CHECKSUM_BLOCK)
            break;
        const int64_t beyond = next.at[SAVED] + next.bytes + view->alignment - 1;
        view->to = least(beyond - beyond % view->alignment, farthest);
    }
}

static ost_read_result fill_window(const saved_part *part, const window *view)
{
    const size_t bytes = (size_t)(view->to - view->from);
    const int64_t position = part->offset + view->from;
    for (size_t done = 0; done < bytes;) {
        const int64_t next = position + (int64_t)done;
        const ssize_t got = pread(part->file, view->data + done, bytes - done, next);
        if (got == 0)
            return (ost_read_result){.end = OST_READ_CUT_SHORT, .position = next};
        if (got < 0 && errno != EINTR)
            return (ost_read_result){.end = OST_READ_FAILED, .error_number = errno};
        done += got > 0 ? (size_t)got : 0;
    }
    if (!part->checksums)
        return (ost_read_result){.end = OST_READ_DONE};
    uint32_t sums[WINDOW_BLOCKS];
    ost_checksums(view->data, bytes, false, sums);
    const char *saved = part->checksums + (size_t)view->from / OST_CHECKSUM_BLOCK * sizeof *sums;
    for (size_t i = 0; i < ost_checksum_count(bytes); i++)
        if (memcmp(&sums[i], saved + i * sizeof *sums, sizeof *sums) != 0)
            return (ost_read_result){.end = OST_READ_DAMAGED,
                                     .position = position + (int64_t)i * OST_CHECKSUM_BLOCK};
    return (ost_read_result){.end = OST_READ_DONE};
}

static ost_read_result read_runs(const saved_part *part, const runs *all, window *view, char *into)
{
    for (int64_t number = all->first; number < all->last; number++) {
        const run each = common_run(all, number);
        if (into && !part->checksums && each.bytes >= WINDOW_BYTES) {
            const window target = {.data = into + each.at[WANTED],
                                   .from = each.at[SAVED],
                                   .to = each.at[SAVED] + each.bytes};
            const ost_read_result result = fill_window(part, &target);
            if (result.end != OST_READ_DONE)
                return result;
            continue;
        }
        for (int64_t done = 0, bytes; done < each.bytes; done += bytes) {
            const int64_t from = each.at[SAVED] + done;
            if (from >= view->to) {
                place_window(all, number, from, view);
                const ost_read_result result = fill_window(part, view);
                if (result.end != OST_READ_DONE)
                    return result;
            }
            bytes = least(each.bytes - done, view->to - from);
            if (into)
                memcpy(into + each.at[WANTED] + done, view->data + (from - view->from),
                       (size_t)bytes);
        }
    }
    return (ost_read_result){.end = OST_READ_DONE};
}

static void prefetch(int file, int64_t from, int64_t to)
{
    if (from < to)
        posix_fadvise(file, from, to - from, POSIX_FADV_WILLNEED);
}

void ost_prefetch_intersections(const ost_saved_parts *parts, const ost_region *wanted)
{
    runs all;
    find_runs((const ost_region *const[]){&parts->region, wanted}, parts->element_bytes, &all);
    /* Adjacent windows share a request, up to a size that the kernel does not cut short. */
    int64_t from = 0, to = 0;
    for (size_t i = 0; i < parts->count; i++) {
        window view = new_window(parts, NULL);
        for (int64_t number = all.first; number < all.last; number++) {
            const run each = common_run(&all, number);
            while (view.to < each.at[SAVED] + each.bytes) {
                place_window(&all, number, most(each.at[SAVED], view.to), &view);
                if (parts->offsets[i] + view.from != to ||
                    parts->offsets[i] + view.to - from > WINDOW_BYTES) {
                    prefetch(parts->file, from, to);
                    from = parts->offsets[i] + view.from;
                }
                to = parts->offsets[i] + view.to;
            }
        }
    }
    prefetch(parts->file, from, to);
}

ost_read_result ost_read_intersections(const ost_saved_parts *parts, const ost_region *wanted,
                                       char *const *into)
{
    runs all;
    find_runs((const ost_region *const[]){&parts->region, wanted}, parts->element_bytes, &all);
    char *data = malloc((size_t)least(WINDOW_BYTES, all.saved_bytes));
    if (!data)
        return (ost_read_result){.end = OST_READ_FAILED, .error_number = ENOMEM};
    const size_t sum_bytes = ost_checksum_count((size_t)all.saved_bytes) * sizeof(uint32_t);
    ost_read_result result = {.end = OST_READ_DONE};
    for (size_t i = 0; i < parts->count && result.end == OST_READ_DONE; i++) {
        const saved_part part = {parts->file, parts->offsets[i],
                                 parts->checksums ? parts->checksums + i * sum_bytes : NULL};
        window view = new_window(parts, data);
        result = read_runs(&part, &all, &view, into ? into[i] : NULL);
        result.part = i;
    }
    free(data);
    return result;
}
