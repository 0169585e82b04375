/* How the members of a transport lie on their hosts, and memory for those on this one to share.
 *
 * Hosts are numbered in the order of their first members, and a host's members have seats in their
 * own order, so neither depends on what the hosts are called. Not thread-safe. */
#ifndef OST_BOOTSTRAP_NODE_LOCAL_H
#define OST_BOOTSTRAP_NODE_LOCAL_H

#include "bootstrap/shm_rendezvous.h"

typedef struct {
    int32_t host_count, host;
    int32_t fewest, most; /* members on any one host */
    /* For each host, the position of the member in the same seat as this rank. It is complete only
     * if that seat is below `fewest`. */
    int32_t *cross_ranks;
    ost_shm_rendezvous
        shm_rendezvous; /* of this host's members; its `position` is this rank's seat */
    bool is_connected;
} ost_node_local;

/* `all` describes the members, and `hosts` has an entry for each rank of the job. Nothing is sent.
 * Even after a failure, ost_node_local_free is due. */
OST_CHECKED ost_status ost_node_local_find(ost_node_local *node_local,
                                           const ost_shm_rendezvous *all, const uint64_t *hosts,
                                           ost_error *error);

/* Does what can be done now. Call it until it sets `is_connected`; `meeting.area` then has `bytes`,
 * and the members have their bells. Noticing a member that never comes is left to the caller. */
OST_CHECKED ost_status ost_node_local_connect(ost_node_local *node_local, size_t bytes,
                                              ost_error *error);

/* Harmless on a zeroed one. */
void ost_node_local_free(ost_node_local *node_local);

#endif
