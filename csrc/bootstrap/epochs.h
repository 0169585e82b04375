/* How many communicators of each group have ended, as far as this rank knows, and why the last one
 * did if it failed.
 *
 * A member that has not connected yet cannot read a failure off a board. Without this record it
 * would take part in its peers' next communicator with a call that was meant for the last. Not
 * thread-safe. */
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
    uint64_t count;
    uint64_t last_failed; /* the number of the last that is known to have failed, or 0 */
    ost_report *report;   /* NULL unless a peer has reported this ending */
} ost_epoch;

/* Zeroed, it is empty. */
typedef struct {
    ost_epoch *buckets[256];
} ost_epochs;

/* NULL if none of the group's communicators has ended. */
const ost_epoch *ost_epochs_find(const ost_epochs *endings, uint64_t group);

/* Raises the group's count to `count` if it is lower. `report` may be NULL. False if out of memory.
 */
bool ost_epochs_record(ost_epochs *endings, uint64_t group, uint64_t count, bool failed,
                       const ost_report *report);

void ost_epochs_free(ost_epochs *endings);

#endif
