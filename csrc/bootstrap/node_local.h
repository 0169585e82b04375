/* Which members of a transport share a host, and shared memory for the members on this host.
 * Hierarchical collectives use it.
 *
 * Hosts are numbered in the order of their first members, and a host's members get local ranks in
 * their own order, so neither depends on the hosts' names. Not thread-safe. */
#ifndef OST_BOOTSTRAP_NODE_LOCAL_H
#define OST_BOOTSTRAP_NODE_LOCAL_H

#include "bootstrap/shm_rendezvous.h"

typedef struct {
    int32_t host_count, host;
    int32_t fewest, most; /* members on any one host */
    /* For each host, the position of the member that has the same local rank as this rank. The list
     * is complete only if that local rank is below `fewest`. */
    int32_t *cross_ranks;
    ost_shm_rendezvous shm_rendezvous; /* its `position` is the local rank */
    bool is_connected;
} ost_node_local;

/* `all` describes the members, and `hosts` has an entry for each of them. Nothing is sent.
 * Even after a failure, ost_node_local_free is due. */
OST_CHECKED ost_status ost_node_local_find(ost_node_local *node_local,
                                           const ost_shm_rendezvous *all, const uint64_t *hosts,
                                           ost_error *error);

/* Does what can be done now. Call it until it sets `is_connected`; its `area` then has `bytes`,
 * and the members have their bells. Noticing a member that never comes is left to the caller. */
OST_CHECKED ost_status ost_node_local_connect(ost_node_local *node_local, size_t bytes,
                                              ost_error *error);

/* Harmless on a zeroed one. */
void ost_node_local_free(ost_node_local *node_local);

#endif
