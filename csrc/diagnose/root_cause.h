/* Follows wait chains: from the ranks that a call is missing, through whatever those ranks wait for
 * or failed on, to the ranks at the root. Any thread may call, with or without a communicator's
 * lock. */
#ifndef OST_DIAGNOSE_ROOT_CAUSE_H
#define OST_DIAGNOSE_ROOT_CAUSE_H

#include "bootstrap/oob.h"
#include "diagnose/wait_graph.h"

typedef struct {
    ost_peers *peers;
    ost_oob *oob; /* NULL if all ranks are on this host */
    int32_t own;
    bool are_gone; /* the ranks have left the group, so their present waits do not matter */
    /* Where the chain leaves the host, query the next part of it. Call again later for the
     * answer. */
    bool queries_remote;
} ost_chain_query;

/* Replaces the error's culprits with the ranks at the ends of their wait chains, and describes one
 * chain. A chain ends at a rank of which nothing is known. */
void ost_root_cause_find(const ost_chain_query *query, ost_error *error,
                         ost_root_cause *root_cause);

/* The wait chain that starts at this rank, for a peer on another host. */
void ost_root_cause_of_self(const ost_chain_query *query, ost_root_cause *root_cause);

/* Asks the ranks on this host at which the wait chains from `ranks` end for their stacks, which a
 * description then gives. Returns whether to wait; see ost_stack_ask. */
bool ost_root_cause_ask_for_stacks(ost_peers *peers, const int32_t *ranks, int32_t count,
                                   int64_t since);

/* As ost_cycles_blame, unless one of the stuck ranks is only dealing with an earlier failure. */
bool ost_root_cause_blame_cycles(ost_wait_graph *graph, ost_peers *peers, int32_t own,
                                 ost_error *error);

#endif
