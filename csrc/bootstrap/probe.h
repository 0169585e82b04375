/* The status probe, which finds out over the OOB channel which members an overdue call is waiting
 * for. The members' OOB threads reply, so it does not matter what their programs are doing. */
#ifndef OST_BOOTSTRAP_PROBE_H
#define OST_BOOTSTRAP_PROBE_H

#include "bootstrap/store_rendezvous.h"

typedef enum { OST_REPLY_NONE, OST_REPLY_BEHIND, OST_REPLY_POSTED } ost_probe_reply;

/* Zeroed, no probe is under way. Not thread-safe. */
typedef struct {
    int64_t ends_at;
    uint64_t tag;
    int32_t reply_count;
    bool is_urgent;
    uint8_t *replies;      /* of each member; NULL until the requests are sent */
    ost_excerpt *excerpts; /* likewise, empty for those who sent none; NULL if none did */
} ost_probe;

typedef struct {
    const ost_store_rendezvous *rendezvous;
    const ost_progress_counters *counters;
    bool lane; /* the members' lane in which call `number` is awaited */
    uint64_t number;
    int64_t due_at;
    bool is_urgent; /* this member probes at once, whatever the others do */
} ost_overdue_call;

/* Call it until it returns true: all have replied or the time is up. `replies` is NULL then only if
 * memory was short. Further calls take in late replies. */
bool ost_probe_advance(ost_probe *probe, const ost_overdue_call *call, int64_t now);

void ost_probe_free(ost_probe *probe);

#endif
