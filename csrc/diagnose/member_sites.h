/* Tells in an error where the members of a group were, from the flight records of this host. Any
 * thread may call. */
#ifndef OST_DIAGNOSE_MEMBER_SITES_H
#define OST_DIAGNOSE_MEMBER_SITES_H

#include "bootstrap/peers.h"

/* A call that rank `own` has made. */
typedef struct {
    uint32_t link;   /* its serial in that rank's record */
    bool lane;       /* of that rank */
    uint64_t number; /* 0 for no call */
    bool is_named;   /* the error gives that rank's site already */
    /* The call has been compared, so every member has made it. This waits for a moment for a member
     * that has yet to record it. */
    bool was_compared;
} ost_own_call;

/* Appends the members' sites in that call, unless they are all the one that is named. Then appends
 * the earliest parting (see parting.h) in a group of `own` or of the error's first culprits. */
void ost_member_sites_explain(ost_peers *peers, int32_t own, const ost_own_call *call,
                              ost_error *error);

#endif
