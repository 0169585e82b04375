/* Following missing ranks, through whatever they wait for or failed on, to those at the root. Any
 * thread may call, with or without a communicator's lock. */
#ifndef OST_DIAGNOSE_ROOT_CAUSE_H
#define OST_DIAGNOSE_ROOT_CAUSE_H

#include "bootstrap/oob.h"
#include "diagnose/wait_graph.h"

typedef struct {
    ost_peers *peers;
    ost_oob *oob; /* NULL if all ranks are on this host */
    int32_t own;
    bool
        are_gone; /* the ranks have left the group, so what they wait for now is beside the point */
    /* Where the trail leaves the host, have the next part of it looked into. Ask again later. */
    bool queries_remote;
} ost_chain_query;

/* Replaces the error's culprits with those at the ends of their trails, and words one trail. A rank
 * of which nothing is known is its own end. */
void ost_root_cause_find(const ost_chain_query *tracker, ost_error *error, ost_root_cause *lead);

/* The trail from this rank itself, for one on another host. */
void ost_root_cause_of_self(const ost_chain_query *tracker, ost_root_cause *lead);

/* As ost_cycles_blame, unless one of the stuck ranks is only dealing with an earlier failure. */
bool ost_root_cause_blame_cycles(ost_wait_graph *survey, ost_peers *peers, int32_t own,
                                 ost_error *error);

#endif
