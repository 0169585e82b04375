/* The wait-for graph of this host: which rank waits for which. It is read from the flight records
 * while their ranks keep running. */
#ifndef OST_DIAGNOSE_WAIT_GRAPH_H
#define OST_DIAGNOSE_WAIT_GRAPH_H

#include "bootstrap/peers.h"
#include "record/record.h"

/* Ranks and waits beyond these are left out. */
enum { OST_GRAPH_RANKS = 256, OST_GRAPH_WAITS = 512 };

typedef enum {
    OST_WAITS_NONE,
    /* Stalls that a thread has long been waiting for, and that only an absent member can end. */
    OST_WAITS_CERTAIN,
    /* Those, and the ones that have long held up a stream, and that lack a member on this host. */
    OST_WAITS_SUSPECT,
    OST_WAITS_BLOCKING,     /* all that hold up a thread or its stream */
    OST_WAITS_WITH_DEVICES, /* and asynchronous ones on a device, which it may wait for unseen */
} ost_wait_filter;

typedef struct {
    int32_t rank;
    ost_record *record; /* NULL unless it has joined on this host */
    int32_t via;        /* the wait that first led here, or -1 */
    int32_t first_wait, wait_count;
    bool is_stuck; /* for the caller */
} ost_graph_rank;

typedef struct {
    ost_stall stall;
    int32_t owner, slot;
    bool is_complete; /* `awaited` has all who are absent */
    int32_t awaited_count, awaited[OST_LISTED_RANKS];
} ost_graph_wait;

/* `via`, `owner` and `awaited` are indices into these lists. Ranks are listed nearest first. */
typedef struct {
    int32_t rank_count, wait_count;
    ost_graph_rank ranks[OST_GRAPH_RANKS];
    ost_graph_wait waits[OST_GRAPH_WAITS];
} ost_wait_graph;

/* Follows the waits of distinct `ranks`. Returns NULL if memory is short; free() the result. */
ost_wait_graph *ost_wait_graph_build(ost_peers *peers, const int32_t *ranks, int32_t count,
                                     ost_wait_filter filter, int64_t now);

/* Appends "rank 3 (pp=1, tp=1, host a)", with as much as the rank's record, or that of `own`,
 * tells. Returns whether there was more to say than "rank 3". */
bool ost_describe_rank(ost_peers *peers, int32_t own, int32_t rank, char *text, size_t capacity);

#endif
