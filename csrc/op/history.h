/* A member's latest calls in one lane of a link on a device. Digests show that the members' calls
 * differ; their histories show which call differed, and how. */
#ifndef OST_OP_HISTORY_H
#define OST_OP_HISTORY_H

#include <stdatomic.h>

#include "op/digest.h"

enum {
    OST_COMPARISON_INTERVAL = 128, /* the most calls from one comparison to the next */
    OST_HISTORY_CALLS = 1024,      /* a host may be far ahead of its device */
};

/* Calls 1, 2, 4 and so on are followed by a comparison, and then one call in each interval. A
 * pair's interval is half as long, which leaves the other half for the sender's excerpt to
 * arrive. */
static inline bool ost_is_comparison_due(uint64_t number, bool pairwise)
{
    return (number & (number - 1)) == 0 || number % (OST_COMPARISON_INTERVAL >> pairwise) == 0;
}

typedef struct {
    ost_call call;
    uint64_t total; /* the `calls` of the digests up to this one */
} ost_history_entry;

/* It holds no pointers, and zeroed it is empty. One thread writes at a time; any thread or process
 * may read. */
typedef struct {
    _Alignas(64) _Atomic uint64_t count;
    _Atomic uint64_t entries[OST_HISTORY_CALLS][sizeof(ost_history_entry) / sizeof(uint64_t)];
} ost_history;

void ost_history_add(ost_history *history, const ost_history_entry *entry);

/* A copy of some calls in a row. It holds no pointers, so it can be sent. */
typedef struct {
    uint64_t last;  /* the number of the last */
    uint32_t count; /* 0 if none is known */
    int32_t rank;
    uint64_t receives; /* whether they are a pair's receives */
    ost_history_entry entries[OST_COMPARISON_INTERVAL];
} ost_excerpt;

/* Copies the calls that end with number `last`, or with the latest if that is earlier. */
void ost_history_read(const ost_history *history, uint64_t last, int32_t rank, bool receives,
                      ost_excerpt *excerpt);

/* Whether an excerpt that came through a store is safe to use. */
bool ost_excerpt_is_valid(const ost_excerpt *excerpt);

/* Compares the calls that are in all the members' excerpts. An OST_ERR_MISMATCH describes the first
 * that differs. */
OST_CHECKED ost_status ost_excerpts_compare(const ost_excerpt *excerpts, int32_t size,
                                            ost_error *error);

#endif
