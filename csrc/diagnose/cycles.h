/* Cycles among the ranks of a wait-for graph that are marked `is_stuck`, and whom to blame for
 * them. */
#ifndef OST_DIAGNOSE_CYCLES_H
#define OST_DIAGNOSE_CYCLES_H

#include "diagnose/wait_graph.h"

/* Whether the waiting rank, and at least one rank that it awaits, are both stuck. */
bool ost_cycle_holds(const ost_wait_graph *graph, const ost_graph_wait *wait);

/* Unmarks ranks until only those remain that wait for a marked one, and that a marked one waits
 * for. Returns whether any do. */
bool ost_cycles_isolate(ost_wait_graph *graph);

/* For isolated cycles. Adds the culprits to `error`, and returns whether the evidence singles them
 * out; if not, they are the ranks that disagree. */
bool ost_cycles_blame(ost_wait_graph *graph, ost_error *error);

/* Appends one of the isolated cycles: "rank 0 waits in recv(...) on 'pp' at train.py:12 for rank 1,
 * which ...". */
void ost_cycle_describe(const ost_wait_graph *graph, ost_peers *peers, int32_t own, char *text,
                        size_t capacity);

#endif
