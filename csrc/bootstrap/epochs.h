/* A group's epoch counts its communicators, from 1. This table holds the last epoch of each group
 * that is known to have ended, and the reason if it failed.
 *
 * A member that has not connected yet cannot read a failure from a control block. Without this
 * table it would join its peers' next communicator with a call that was meant for the previous one.
 * Not thread-safe. */
#ifndef OST_BOOTSTRAP_EPOCHS_H
#define OST_BOOTSTRAP_EPOCHS_H

#include <stdbool.h>

#include "base/error.h"

typedef struct {
    int32_t reporter;
    ost_error cause;
} ost_report;

typedef struct ost_epoch {
    struct ost_epoch *next;
    uint64_t group;
    uint64_t epoch;
    uint64_t last_failed; /* the last epoch that is known to have failed, or 0 */
    ost_report *report;   /* NULL unless a peer has reported the failure of `epoch` */
} ost_epoch;

/* Zeroed, it is empty. */
typedef struct {
    ost_epoch *buckets[256];
} ost_epochs;

/* NULL if none of the group's communicators has ended. */
const ost_epoch *ost_epochs_find(const ost_epochs *epochs, uint64_t group);

/* Raises the group's last ended epoch to `epoch` if it is lower. `report` may be NULL. False if out
 * of memory. */
bool ost_epochs_record(ost_epochs *epochs, uint64_t group, uint64_t epoch, bool failed,
                       const ost_report *report);

void ost_epochs_free(ost_epochs *epochs);

#endif
